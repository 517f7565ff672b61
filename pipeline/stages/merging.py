"""Merges rows of totals into fewer."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gputrail.pipeline.stages.arrays import take, whole
from gputrail.pipeline.stages.groups import Groups, totals
from gputrail.schemas.store import tables
from gputrail.schemas.store.rows import NODE_KEYS, ZERO_BUCKET

_Ints = NDArray[np.int64]

# Text stays in dictionaries up to the file: a kernel's name can take kilobytes.
CODED_ROLLUPS = tables.coded(tables.ROLLUPS)

_ROW_KEYS = [
    *tables.LABELS.names,
    "kind",
    "name",
    "path",
    "device",
    "window_ns",
    "window_length_ns",
]
_SUMS = [
    *("execution_count", "error_count", "total_time_ns", "self_time_ns", "memory_allocated"),
    *("cache_misses", "flops"),
]
_EXTREMES: dict[str, np.ufunc] = {
    **dict.fromkeys(["min_time_ns", "first_step"], np.minimum),
    **dict.fromkeys(["max_time_ns", "peak_memory", "max_self_ns", "last_step"], np.maximum),
}


def _with_keys(
    figures: dict[str, Any], rows: pa.Table, first: _Ints, schema: pa.Schema
) -> pa.Table:
    """Makes a table of `figures`, with the other columns taken from each group's first row."""
    chosen = pa.array(first)
    columns = [
        figures[name] if name in figures else take(whole(rows[name]), chosen)
        for name in schema.names
    ]
    return pa.table(columns, schema.names).cast(schema)


def merge_rows(partial: pa.Table) -> pa.Table:
    """Merges the rollups of each node and window. Rows with steps and without stay apart."""
    partial = partial.combine_chunks()
    (rows,) = partial.to_batches()
    groups = Groups([*(rows[key] for key in _ROW_KEYS), rows["first_step"].is_null()])
    first = groups.reduce(np.minimum, np.arange(len(rows)))

    figures = _merged_figures(rows, groups)

    owners = groups.of_row[pc.list_parent_indices(rows["steps"]).to_numpy()]
    firsts, lasts = (part.to_numpy() for part in rows["steps"].flatten().flatten())
    figures["steps"] = joined_runs(owners, firsts, lasts, len(first))
    is_coded = pa.types.is_dictionary(rows["name"].type)
    return _with_keys(figures, partial, first, CODED_ROLLUPS if is_coded else tables.ROLLUPS)


def merge_node_windows(length_ns: int, partial: pa.Table) -> pa.Table:
    """Merges rollups over their paths and over windows of this length, in the order of time."""
    start = partial["window_ns"].to_numpy()
    changed = {
        "window_ns": pa.array(start - start % length_ns),
        "path": pa.nulls(len(partial), partial["path"].type),
    }
    rows = pa.table({name: changed.get(name, partial[name]) for name in partial.column_names})
    merged = merge_rows(rows).cast(tables.ROLLUPS)
    return merged.sort_by([("window_ns", "ascending"), ("process", "ascending")])


def merge_nodes(partial: pa.Table) -> pa.Table:
    """Merges rollups, or rows of tables.NODE_TOTALS, into one of those for each node."""
    partial = partial.select(tables.NODE_TOTALS.names).combine_chunks()
    (rows,) = partial.to_batches()
    groups = Groups([rows[key] for key in NODE_KEYS])
    first = groups.reduce(np.minimum, np.arange(len(rows)))
    return _with_keys(_merged_figures(rows, groups), partial, first, tables.NODE_TOTALS)


def _merged_figures(rows: pa.RecordBatch, groups: Groups) -> dict[str, pa.Array]:
    figures = {name: groups.sum_of_known(rows[name]) for name in _SUMS}
    for name, operation in _EXTREMES.items():
        if name in rows.schema.names:
            figures[name] = groups.extreme_of_known(operation, rows[name])

    buckets, counts = (part.to_numpy() for part in rows["histogram"].flatten().flatten())
    owners = groups.of_row[pc.list_parent_indices(rows["histogram"]).to_numpy()]
    cell = _cell(owners, buckets.astype(np.int64))
    return figures | {"histogram": _histograms(*_counted(cell, counts), groups.size)}


def joined_runs(owners: _Ints, firsts: _Ints, lasts: _Ints, size: int) -> pa.Array:
    """Returns a list of intervals for each of `size` owners, with those that touch joined."""
    order = np.lexsort((firsts, owners))
    owners, firsts = owners[order], firsts[order]
    # The greatest `last` so far. Ranks leave room to keep the owners apart in one number.
    values, ranks = np.unique(lasts[order], return_inverse=True)
    reach = values[np.maximum.accumulate(owners * len(values) + ranks) - owners * len(values)]
    begins = np.ones(len(owners), bool)
    is_past = (firsts[1:] > reach[:-1]) & (firsts[1:] - 1 > reach[:-1])
    begins[1:] = (owners[1:] != owners[:-1]) | is_past
    runs = pa.StructArray.from_arrays(
        [firsts[begins], reach[np.roll(begins, -1)]], fields=list(tables.STEP_RUN)
    )
    return _lists(owners[begins], runs, size)


def _lists(owners: _Ints, items: pa.Array, size: int) -> pa.Array:
    """Makes `size` lists from items that are sorted by their owners."""
    offsets = np.searchsorted(owners, np.arange(size + 1)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, items)


def _cell(group: _Ints, bucket: _Ints) -> _Ints:
    return group << 16 | bucket - ZERO_BUCKET


def _run_starts(ordered: _Ints) -> _Ints:
    return np.flatnonzero(np.append(len(ordered) > 0, ordered[1:] != ordered[:-1]))


def _counted(cells: _Ints, counts: _Ints) -> tuple[_Ints, _Ints]:
    """Returns the distinct cells in order, with totals. Most are rare, so sorting beats hashing."""
    order = np.argsort(cells)
    cells, counts = cells[order], counts[order]
    starts = _run_starts(cells)
    return cells[starts], totals(lambda values: np.add.reduceat(values, starts), counts)


def _histograms(cells: _Ints, counts: _Ints, size: int) -> pa.Array:
    """Makes `size` histograms from sorted cells and their counts."""
    entries = pa.StructArray.from_arrays(
        [((cells & 0xFFFF) + ZERO_BUCKET).astype(np.int16), counts],
        fields=list(tables.HISTOGRAM_BUCKET),
    )
    return _lists(cells >> 16, entries, size)
