"""The `memory` report: what is in use, who holds it, and what keeps growing."""

from typing import Any, TextIO

import duckdb
import pyarrow as pa

from gputrail.schemas.models.reports import Format, MemoryRows, Selection
from gputrail.schemas.store.losses import Loss
from gputrail.sinks.query import filters
from gputrail.sinks.query.connection import scratch
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.columns import BY_PROCESS, Column, process_columns, show, tail_of
from gputrail.sinks.reports.render import format_bytes, format_time, render
from gputrail.sinks.reports.view_rows import rows_with_runs, selected_rows

_BY_LAYER = f"{BY_PROCESS}, allocator"
_MAX_NAMED = 3
_MAX_TIMELINE_ROWS = 50

# These losses never take an allocation.
_NEVER_ALLOCATIONS = Loss.TOO_MANY_OPEN, Loss.UNREADABLE_SPAN, Loss.STREAM_TIME


def _format_time(time_ns: int) -> str:
    return format_time(time_ns, precision="milliseconds")


def _format_rate(rate: float) -> str:
    return format_bytes(round(rate))


def _holder_columns(moment: str) -> list[Column]:
    return [
        Column("bytes", f"at_{moment}_bytes", format_bytes),
        Column("count", f"at_{moment}_count", "{:,}".format),
        Column("name", "coalesce(name, '(not itemised)')"),
        Column("path", tail_of("path")),
    ]


_COLUMNS = {
    MemoryRows.USAGE: [
        Column("live", "live_bytes", format_bytes),
        Column("peak", "peak_bytes", format_bytes),
        Column("reserved", "peak_reserved_bytes", format_bytes),
        Column("peak at", "peak_ns", _format_time),
        Column("ended", "ended"),
    ],
    MemoryRows.TIMELINE: [
        Column("time", "time_ns", _format_time),
        Column("step", "step"),
        Column("live", "live_bytes", format_bytes),
        Column("peak", "peak_bytes", format_bytes),
        Column("reserved", "reserved_bytes", format_bytes),
    ],
    MemoryRows.PEAK: _holder_columns("peak"),
    MemoryRows.END: _holder_columns("end"),
    MemoryRows.GROWTH: [
        Column("live", "live_bytes", format_bytes),
        Column("a second", "bytes_per_second", _format_rate),
        Column("a step", "bytes_per_step", _format_rate),
        Column("name", "coalesce(name, '(the whole layer)')"),
        Column("path", tail_of("path")),
    ],
}

# The conditions under which a layer's figures are uncertain, each with its note.
_DOUBTS = {
    "basis = 'events' AND unmatched_frees > 0": (
        "memory was freed whose allocation is not on record. What was held before the recording "
        "is missing, so live and peak are lower bounds."
    ),
    "basis != 'readings' AND untracked_bytes IS NULL AND live_bytes IS NOT NULL": (
        "the events have no addresses, so memory cannot be traced to paths."
    ),
    "untracked_bytes > 0": (
        "some memory was allocated before the recording, or its events were lost. It is in live "
        "and peak, and is `(not itemised)` among the holders."
    ),
    "untracked_bytes < 0": (
        "less is in use than the recorded allocations: frees were lost, so holders and growth may "
        "show memory that is gone."
    ),
    "basis = 'readings'": (
        "the figures are PyTorch's counters, read once a second, which do not say who holds the "
        "memory."
    ),
}


def print_memory(
    store: Store, selection: Selection, rows: MemoryRows, limit: int, form: Format, out: TextIO
) -> list[str]:
    """Print the report, and return notes. CSV and JSON have the columns of one view."""
    store.spill_early()
    with store.computed("memory_history", f"FROM _memory_history({filters.arguments(selection)})"):
        return _print(store, selection, rows, limit, form, out)


def _from_history(store: Store, view: str, selection: Selection) -> duckdb.DuckDBPyRelation:
    """Sorting the changes is most of each view's work, so the report does that only once."""
    return rows_with_runs(store, f"_{view}_of('memory_history', {filters.arguments(selection)})")


def _print(
    store: Store, selection: Selection, rows: MemoryRows, limit: int, form: Format, out: TextIO
) -> list[str]:
    usage = _from_history(store, "memory_usage", selection).order(_BY_LAYER)
    labels = [
        *process_columns(usage),
        Column("device", "coalesce(device::VARCHAR, 'host')"),
        Column("allocator", "allocator"),
    ]
    found = usage if rows is MemoryRows.USAGE else _rows(store, selection, rows, usage, limit)
    if form is Format.TABLE:
        _show(found, labels, rows, out)
    else:
        render(found, form, out)
    if not len(usage):
        return [
            "no allocation or allocator reading matches. They come from register_allocation(), "
            "CUPTI, CuPy, PyTorch on a GPU, and traces made with profile_memory=True."
        ]

    notes = _doubts(usage, labels)
    growing = found if rows is MemoryRows.GROWTH else None
    if rows is MemoryRows.USAGE and form is Format.TABLE:
        growing = _rows(store, selection, MemoryRows.GROWTH, usage, limit)
        holders = _bounded(store, "memory_holders", selection, usage)
        sections = [
            ("Live at the peak", MemoryRows.PEAK, _largest(holders, "peak", limit)),
            ("Live at the end", MemoryRows.END, _largest(holders, "end", limit)),
            ("Keeps growing", MemoryRows.GROWTH, growing),
        ]
        for title, sort, section in sections:
            if len(section):
                out.write(f"\n{title}:\n")
                _show(section, labels, sort, out)
    if growing is not None and not len(growing):
        notes.insert(0, "no path's memory kept growing through the second half of its run.")
    return notes


def _rows(
    store: Store, selection: Selection, rows: MemoryRows, usage: duckdb.DuckDBPyRelation, limit: int
) -> duckdb.DuckDBPyRelation:
    if rows is MemoryRows.GROWTH:
        growth = _bounded(store, "memory_growth", selection, usage)
        return growth.order(f"growth_bytes DESC, {_BY_LAYER}, path, name")
    if rows is MemoryRows.TIMELINE:
        bucket_ns = _bucket_ns(store, selection, usage)
        timeline = selected_rows(store, "memory_timeline", selection, bucket_ns=bucket_ns)
        return timeline.order(f"{_BY_LAYER}, time_ns")
    return _largest(_bounded(store, "memory_holders", selection, usage), rows, limit)


def _bounded(
    store: Store, view: str, selection: Selection, usage: duckdb.DuckDBPyRelation
) -> duckdb.DuckDBPyRelation:
    """The view's rows, with `is_lower_bound` set on the paths of layers that may lack allocations.

    A layer that is known to lack frees has no bound, and its own note.
    """
    harmless = [loss.reason for loss in _NEVER_ALLOCATIONS]
    query = "SELECT process FROM losses WHERE reason NOT IN ?::VARCHAR[]"
    lossy = {process for (process,) in store.rows(query, [harmless])}
    layer = "process, device, allocator"
    layers = usage.filter("coalesce(untracked_bytes >= 0, true)").project(layer).fetchall()
    short = {found for found in layers if found[0] in lossy}
    rows = _from_history(store, view, selection)
    marks = [
        tuple(own) in short and name is not None
        for *own, name in rows.project(f"{layer}, coalesce(name, path)").fetchall()
    ]
    marked = rows.to_arrow_table().append_column("is_lower_bound", pa.array(marks, pa.bool_()))
    return scratch().from_arrow(marked)


def _show(
    found: duckdb.DuckDBPyRelation, labels: list[Column], rows: MemoryRows, out: TextIO
) -> None:
    if "is_lower_bound" in found.columns and len(found.filter("is_lower_bound")):
        labels = [*labels, Column("bound", "if(is_lower_bound, 'at least', '')")]
    show(found, labels + _COLUMNS[rows], out)


def _largest(holders: duckdb.DuckDBPyRelation, moment: str, limit: int) -> duckdb.DuckDBPyRelation:
    """The largest holders of each layer."""
    order = f"at_{moment}_bytes DESC, path, name"
    number = f"row_number() OVER (PARTITION BY process, device, allocator ORDER BY {order})"
    return (
        holders.filter(f"at_{moment}_bytes != 0")
        .project(f"*, {number} AS number")
        .filter(f"number <= {limit:d}")
        .order(f"{_BY_LAYER}, number")
        .project("* EXCLUDE (number)")
    )


def _bucket_ns(store: Store, selection: Selection, usage: duckdb.DuckDBPyRelation) -> int:
    """A round length of time that gives the longest run at most about _MAX_TIMELINE_ROWS."""
    [(longest_ns,)] = store.rows(
        """
        SELECT max(least(last_seen_ns, $until::BIGINT) - greatest(first_seen_ns, $since::BIGINT))
        FROM _processes WHERE process IN $processes::VARCHAR[]
        """,
        {
            "since": selection.since_ns,
            "until": selection.until_ns,
            "processes": [process for (process,) in usage.project("process").fetchall()],
        },
    )
    lengths = (digit * 10**power for power in range(6, 19) for digit in (1, 2, 5))
    return int(next(ns for ns in lengths if ns * _MAX_TIMELINE_ROWS >= (longest_ns or 0)))


def _doubts(usage: duckdb.DuckDBPyRelation, labels: list[Column]) -> list[str]:
    notes = []
    for condition, doubt in _DOUBTS.items():
        layers = usage.filter(condition).project(", ".join(c.expression for c in labels)).fetchall()
        if layers:
            named = "; ".join(_format_layer(labels, layer) for layer in layers[:_MAX_NAMED])
            if len(layers) > _MAX_NAMED:
                named += f"; and {len(layers) - _MAX_NAMED:,} more"
            notes.append(f"for {named}: {doubt}")
    if len(usage.aggregate("count(*) AS layers", "process, device").filter("layers > 1")):
        notes.append("one allocator's memory may lie inside another's: do not add them up.")
    return notes


def _format_layer(labels: list[Column], values: tuple[Any, ...]) -> str:
    *owner, device, allocator = values
    parts = [
        f"{label.heading} {value!r}"
        for label, value in zip(labels, owner, strict=False)
        if value is not None
    ]
    where = "the host" if device == "host" else f"device {device}"
    return ", ".join([*parts, f"{where}, allocator {allocator!r}"])
