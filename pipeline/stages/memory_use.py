"""Rolls up the memory in use, by process, device, allocator and window."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gputrail.pipeline.stages.arrays import numbers, whole
from gputrail.pipeline.stages.groups import Groups
from gputrail.schemas.store import tables
from gputrail.schemas.store.rows import WINDOW_NS

_KEYS = [*tables.LABELS.names, "device", "allocator"]
_NEEDED = [*tables.LABELS.names, "device", "start_ns", "span_id"]
_NONE = tables.MEMORY_USE.empty_table()


def memory_use_of(spans: pa.Table) -> pa.Table:
    """Makes the rows from the events that carry a total. The driver's allocations have none."""
    found = [part for part in (_registered(spans), _readings(spans)) if part is not None]
    if not found:
        return _NONE
    gauges = pa.concat_tables(found)
    gauges = gauges.filter(pc.and_(gauges["bytes"].is_valid(), gauges["start_ns"].is_valid()))
    if len(gauges) == 0:
        return _NONE
    time, size = gauges["start_ns"].to_numpy(), gauges["bytes"]
    columns = {name: gauges[name] for name in _KEYS} | {"peak_bytes": size, "last_bytes": size}
    columns |= {"window_ns": time - time % WINDOW_NS, "last_ns": time}
    rows = pa.table(columns).select(tables.MEMORY_USE.names)
    return merge_memory_use(rows, numbers(whole(gauges["span_id"]), 0)).cast(tables.MEMORY_USE)


def merge_memory_use(rows: pa.Table, *tie_breakers: NDArray[Any]) -> pa.Table:
    """Keeps the last row of each window, and gives it the window's peak."""
    keys = [name for name in (*_KEYS, "window_ns", "window_length_ns") if name in rows.column_names]
    groups = Groups([whole(rows[key]) for key in keys])
    order = np.lexsort((*tie_breakers, rows["last_ns"].to_numpy()))
    last = rows.take(order[groups.reduce(np.maximum, np.argsort(order))])
    peak = pa.array(groups.reduce(np.maximum, rows["peak_bytes"].to_numpy()))
    return last.set_column(last.column_names.index("peak_bytes"), "peak_bytes", peak)


def _text(value: str | None) -> pa.Scalar:
    """With no type given, Arrow searches the disk for optional modules on each call."""
    return pa.scalar(value, pa.string())


def _gauges(rows: pa.Table, allocator: pa.Array, size: pa.Array) -> pa.Table:
    return rows.select(_NEEDED).append_column("allocator", allocator).append_column("bytes", size)


def _registered(spans: pa.Table) -> pa.Table | None:
    if spans["in_use_bytes"].null_count == len(spans):
        return None
    rows = spans.select([*_NEEDED, "in_use_bytes"]).filter(spans["in_use_bytes"].is_valid())
    return _gauges(rows, pa.repeat(_text("registered"), len(rows)), rows["in_use_bytes"])


def _readings(spans: pa.Table) -> pa.Table | None:
    kind = whole(spans["kind"])
    is_sample = pc.equal(kind.indices, kind.dictionary.index(_text("sample")).cast(pa.int32()))
    if is_sample.true_count == 0:
        return None
    rows = spans.select([*_NEEDED, "name", "attributes"]).filter(is_sample)
    name, attributes = (rows[column].cast(pa.string()) for column in ("name", "attributes"))

    def attribute(sample: str, pattern: str) -> pa.Array:
        found = pc.struct_field(pc.extract_regex(attributes, "[{,]" + pattern), "value")
        return pc.if_else(pc.equal(name, _text(sample)), found, _text(None))

    number = r":(?P<value>\d{1,18})[,}]"
    allocated = attribute("gputrail.allocator", '"allocated_bytes"' + number)
    used = attribute("gputrail.device", '"memory_used_bytes"' + number)
    framework = attribute("gputrail.allocator", r'"allocator":"(?P<value>[^"\\]*)"')
    allocator = pc.if_else(used.is_valid(), _text("device"), framework)
    return _gauges(rows, allocator, pc.coalesce(allocated, used).cast(pa.int64()))
