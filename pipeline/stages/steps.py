"""Step records as Arrow: the decoder's rows, and their merging."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gputrail.pipeline.stages.arrays import numbers, whole
from gputrail.pipeline.stages.groups import Groups
from gputrail.schemas import native
from gputrail.schemas.store import tables
from gputrail.schemas.store.rows import TOO_LARGE

# As DecodedStepRow in native/otlp/decoder.h.
_ROW = np.dtype([(name, np.int64) for name in ("batch", *native.STEP_COLUMNS)])
_ABSENT = -(2**63)
_NONE = tables.STEPS.empty_table()

_KEYS = [*tables.LABELS.names, "start_ns", "step", "device"]
_GREATEST = ("last_step", "max_duration_ns", "rss_bytes", "last_ns", "lacks_work")

# When records are merged, the slowest steps of each period stay as they are: this many, of
# those that took this many times the period's mean.
SLOW_STEPS_KEPT = 50
_SLOW_FACTOR = 2


def step_rows(buffer: Any, batches: list[dict[str, Any]]) -> pa.Table:
    """Returns rows of tables.STEPS, and sets each batch's `step_rows` to how many are its own."""
    rows = np.frombuffer(buffer, _ROW)
    counts = np.bincount(rows["batch"], minlength=len(batches))
    for batch, count in zip(batches, counts.tolist(), strict=True):
        batch["step_rows"] = count
    if len(rows) == 0:
        return _NONE
    owners = pa.array(rows["batch"])
    labels = pa.Table.from_pylist(batches, tables.LABELS).take(owners)
    figures = [pa.array(rows[name], mask=rows[name] == _ABSENT) for name in native.STEP_COLUMNS]
    return pa.table([*labels.columns, *figures], schema=tables.STEPS)


def step_stack_rows(batches: list[dict[str, Any]]) -> pa.Table:
    """Returns a row of tables.STEP_STACKS for each of these batches that has any."""
    rows = [row | {"attributes": row["step_stacks"]} for row in batches if row.get("step_stacks")]
    return pa.Table.from_pylist(rows, tables.STEP_STACKS)


def merge_steps(length_ns: int | None, rows: pa.Table, block_steps: int = TOO_LARGE) -> pa.Table:
    """Adds up each record's rows for a device. With a length, it first merges the records of each
    such period and each block of step numbers."""
    rows = rows.combine_chunks()
    if length_ns:
        rows = _keyed_by_period(rows, length_ns, block_steps)
    is_host = whole(rows["duration_ns"]).is_valid()
    groups = Groups([*(whole(rows[key]) for key in _KEYS), is_host])
    # A device's gap before its first work only shrinks as more work is reported.
    order = np.lexsort([_last_if_null(rows[name]) for name in ("lead_in_ns", "first_ns")])
    first = rows.take(order[groups.reduce(np.minimum, np.argsort(order))])

    columns = {name: first[name] for name in (*_KEYS, "first_ns", "lead_in_ns")}
    for name in tables.STEPS.names:
        if name in _GREATEST:
            columns[name] = groups.extreme_of_known(np.maximum, whole(rows[name]))
        elif name not in columns:
            columns[name] = groups.sum_of_known(whole(rows[name]))
    merged = pa.table([columns[name] for name in tables.STEPS.names], schema=tables.STEPS)
    # Neighbours that are alike make for small differences, which is how the columns are stored.
    return merged.sort_by([(name, "ascending") for name in ("process", "device", "start_ns")])


def _last_if_null(column: pa.ChunkedArray) -> NDArray[Any]:
    return numbers(whole(column), TOO_LARGE)


def _keyed_by_period(rows: pa.Table, length_ns: int, block_steps: int) -> pa.Table:
    """Gives the rows of the records that are to be merged the start and step of their first.

    Records are merged only if the same figures are known of them. A device's rows whose record is
    in another file stay as they are.
    """
    start, step = (numbers(whole(rows[name]), -1) for name in ("start_ns", "step"))
    duration, count = (numbers(whole(rows[name]), 0) for name in ("duration_ns", "step_count"))
    is_host = whole(rows["duration_ns"]).is_valid().to_numpy(zero_copy_only=False)
    records = Groups([whole(rows["process"]), whole(rows["start_ns"])])
    lacks_work = records.count(whole(rows["lacks_work"]).is_valid()) > 0
    has_work = records.count(whole(rows["first_ns"]).is_valid()) > 0

    known = ("step", "other_ns", "rank_wait_ns", "cpu_ns", "run_queue_ns", "throttled_ns")
    periods = Groups(
        [
            *(whole(rows[name]) for name in tables.LABELS.names),
            *(whole(rows[name]).is_valid() for name in known),
            pa.array(start // length_ns),
            pa.array(step // block_steps),
            *map(pa.array, (is_host, count > 0, (lacks_work + 2 * has_work)[records.of_row])),
        ]
    )
    mean = (periods.total(duration) / np.maximum(periods.total(count), 1))[periods.of_row]
    is_slow = (count == 1) & (duration > _SLOW_FACTOR * mean)
    is_unfinished = (count == 0) & (step >= 0)
    is_kept = is_unfinished | (is_slow & (_ranks(periods, duration * is_slow) < SLOW_STEPS_KEPT))
    is_merged = is_host & ~is_kept

    def first_of_period(values: NDArray[Any]) -> NDArray[Any]:
        """For each row, the least value in its record's period; -1 if the record is not merged."""
        least = periods.reduce(np.minimum, np.where(is_merged, values, TOO_LARGE))
        of_hosts = np.where(is_merged, least[periods.of_row], -1)
        return records.reduce(np.maximum, of_hosts)[records.of_row]

    new_start, new_step = first_of_period(start), first_of_period(step)
    is_one = pa.array(is_merged & (count == 1))
    changed = {
        "start_ns": pa.array(np.where(new_start >= 0, new_start, start)),
        "step": pa.array(np.where(new_step >= 0, new_step, step), mask=step < 0),
        "last_step": pc.if_else(is_one, rows["step"], rows["last_step"]),
        "max_duration_ns": pc.if_else(is_one, rows["duration_ns"], rows["max_duration_ns"]),
    }
    return pa.table({name: changed.get(name, rows[name]) for name in rows.column_names})


def _ranks(groups: Groups, values: NDArray[Any]) -> NDArray[Any]:
    """Each row's place in its group, from 0 for the greatest value."""
    place = np.argsort(np.lexsort((-values, groups.of_row)))
    ranks: NDArray[Any] = place - groups.reduce(np.minimum, place)[groups.of_row]
    return ranks
