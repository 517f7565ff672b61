"""The third stage: spans to partial totals, by node, path, process, device and window."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gputrail.pipeline.arrays import numbers, take
from gputrail.schemas import tables

_Ints = NDArray[np.int64]

# Text stays in dictionaries up to the file: a kernel's name can take kilobytes.
CODED_ROLLUPS = tables.coded(tables.ROLLUPS)

# The resource stands for all the labels, which are derived from it.
_KEYS = ["resource", "kind", "name", "path", "device"]
_MEASURES = ["start_ns", "duration_ns", "self_ns", "bytes", "cache_misses", "flops", "status"]

# How rollup rows merge.
_ROW_KEYS = [*tables.LABELS.names, "kind", "name", "path", "device", "window_ns"]
_SUMS = [
    *("execution_count", "error_count", "total_time_ns", "self_time_ns", "memory_allocated"),
    *("cache_misses", "flops"),
]
_EXTREMES: dict[str, np.ufunc] = {
    **dict.fromkeys(["min_time_ns", "first_step"], np.minimum),
    **dict.fromkeys(["max_time_ns", "peak_memory", "max_self_ns", "last_step"], np.maximum),
}

# For these `bytes` is what was moved, not what was allocated.
_TRANSFER_KINDS = pa.array(["memcpy", "memset"])


def bucket_of(duration_ns: _Ints) -> _Ints:
    buckets = np.ceil(np.log2(np.maximum(duration_ns, 1)) * tables.BUCKETS_PER_DOUBLING)
    return np.where(duration_ns > 0, buckets, tables.ZERO_BUCKET).astype(np.int64)


def roll_up(spans: pa.Table) -> pa.Table:
    """Of the finished executions that no summary stands for. Text columns are dictionaries."""
    counted = pc.and_not(
        spans["duration_ns"].is_valid(), pc.or_(spans["unfinished"], spans["folded"])
    )
    rows = np.flatnonzero(counted.to_numpy())
    if len(rows) == 0:
        return CODED_ROLLUPS.empty_table()
    narrow = spans.select([*_KEYS, *_MEASURES, "step"])
    if len(rows) < len(spans):
        narrow = narrow.filter(counted)
    (columns,) = narrow.combine_chunks().to_batches()

    duration = columns["duration_ns"].to_numpy()
    window = columns["start_ns"].to_numpy() // tables.WINDOW_NS
    step, stepless = numbers(columns["step"], 0), columns["step"].is_null()
    groups = Groups([*(columns[key] for key in _KEYS), pa.array(window), stepless])
    first = groups.reduce(np.minimum, np.arange(len(rows)))

    kind, status = columns["kind"], columns["status"]
    moved = pc.is_in(kind.dictionary, _TRANSFER_KINDS).take(kind.indices.take(first))
    allocates = pc.invert(moved).to_numpy(zero_copy_only=False)
    size = numbers(columns["bytes"], 0)
    failed = pc.equal(status.dictionary, "error").take(status.indices).fill_null(False)
    no_step = stepless.take(first).to_numpy(zero_copy_only=False)
    places = Groups([columns["resource"].take(first), pa.array(window[first])])
    keeper = places.reduce(np.minimum, np.arange(len(first)))[places.of_row]
    self_time = groups.sum_of_known(columns["self_ns"])

    figures = {
        "window_ns": window[first] * tables.WINDOW_NS,
        "execution_count": np.bincount(groups.of_row),
        "error_count": groups.count(failed),
        "total_time_ns": groups.total(duration),
        "min_time_ns": groups.reduce(np.minimum, duration),
        "max_time_ns": groups.reduce(np.maximum, duration),
        "self_time_ns": self_time,
        "memory_allocated": groups.total(size) * allocates,
        "peak_memory": groups.reduce(np.maximum, size) * allocates,
        "cache_misses": groups.sum_of_known(columns["cache_misses"]),
        "flops": groups.sum_of_known(columns["flops"]),
        "histogram": groups.histograms(bucket_of(duration)),
        "max_self_ns": pa.array(
            groups.reduce(np.maximum, numbers(columns["self_ns"], 0)),
            mask=self_time.is_null().to_numpy(zero_copy_only=False),
        ),
        "first_step": pa.array(groups.reduce(np.minimum, step), mask=no_step),
        "last_step": pa.array(groups.reduce(np.maximum, step), mask=no_step),
        "steps": _step_runs(np.where(no_step, -1, keeper)[groups.of_row], step, len(first)),
    }
    return _with_keys(figures, spans, rows[first], CODED_ROLLUPS)


def _with_keys(
    figures: dict[str, Any], rows: pa.Table, first: _Ints, schema: pa.Schema
) -> pa.Table:
    """The columns that `figures` lacks are those of each group's first row."""
    chosen = pa.array(first)
    columns = [
        figures[name] if name in figures else take(_whole(rows[name]), chosen)
        for name in schema.names
    ]
    return pa.table(columns, schema.names).cast(schema)


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def merge(parts: list[pa.Table]) -> pa.Table:
    """The same totals in fewer rows, so that a query's cost does not grow with the event rate."""
    return parts[0] if len(parts) == 1 else merge_rows(pa.concat_tables(parts))


def merge_rows(partial: pa.Table) -> pa.Table:
    """Rows with no `steps` are from before rollups had them, and stay apart."""
    partial = partial.combine_chunks()
    (rows,) = partial.to_batches()
    apart = [rows[name].is_null() for name in ("first_step", "steps")]
    groups = Groups([*(rows[key] for key in _ROW_KEYS), *apart])
    first = groups.reduce(np.minimum, np.arange(len(rows)))

    figures = _merged_figures(rows, groups)

    owners = groups.of_row[pc.list_parent_indices(rows["steps"]).to_numpy()]
    firsts, lasts = (part.to_numpy() for part in rows["steps"].flatten().flatten())
    runs = joined_runs(owners, firsts, lasts, len(first))
    figures["steps"] = pa.ListArray.from_arrays(
        runs.offsets, runs.values, mask=apart[1].take(first)
    )
    is_coded = pa.types.is_dictionary(rows["name"].type)
    return _with_keys(figures, partial, first, CODED_ROLLUPS if is_coded else tables.ROLLUPS)


def merge_nodes(partial: pa.Table) -> pa.Table:
    """Rows of tables.NODE_TOTALS, one for each node."""
    partial = partial.combine_chunks()
    (rows,) = partial.to_batches()
    groups = Groups([rows[key] for key in tables.NODE_KEYS])
    first = groups.reduce(np.minimum, np.arange(len(rows)))
    return _with_keys(_merged_figures(rows, groups), partial, first, tables.NODE_TOTALS)


def _merged_figures(rows: pa.RecordBatch, groups: "Groups") -> dict[str, pa.Array]:
    figures = {name: groups.sum_of_known(rows[name]) for name in _SUMS}
    for name, operation in _EXTREMES.items():
        if name in rows.schema.names:
            figures[name] = groups.extreme_of_known(operation, rows[name])

    buckets, counts = (part.to_numpy() for part in rows["histogram"].flatten().flatten())
    owners = groups.of_row[pc.list_parent_indices(rows["histogram"]).to_numpy()]
    cell = _cell(owners, buckets.astype(np.int64))
    return figures | {"histogram": _histograms(*_counted(cell, counts), groups.size)}


def joined_runs(owners: _Ints, firsts: _Ints, lasts: _Ints, size: int) -> pa.Array:
    """For each of `size` owners, its runs of numbers, with those that touch made one."""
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
    """`size` lists, from items in the order of their owners."""
    offsets = np.searchsorted(owners, np.arange(size + 1)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, items)


def _cell(group: _Ints, bucket: _Ints) -> _Ints:
    return group << 16 | bucket - tables.ZERO_BUCKET


def _run_starts(ordered: _Ints) -> _Ints:
    return np.flatnonzero(np.append(len(ordered) > 0, ordered[1:] != ordered[:-1]))


def _counted(cells: _Ints, counts: _Ints) -> tuple[_Ints, _Ints]:
    """The distinct cells in order, and their totals. Most are rare, so sorting beats hashing."""
    order = np.argsort(cells)
    cells, counts = cells[order], counts[order]
    starts = _run_starts(cells)
    return cells[starts], _totals(lambda values: np.add.reduceat(values, starts), counts)


def _totals(add_up: Callable[[NDArray[Any]], NDArray[Any]], values: NDArray[Any]) -> NDArray[Any]:
    """A sum of integers that would wrap is TOO_LARGE instead."""
    sums = add_up(values)
    if values.dtype == np.int64 and int(values.max(initial=0)) * len(values) >= tables.TOO_LARGE:
        sums[add_up(values.astype(np.float64)) >= 9e18] = tables.TOO_LARGE
    return sums


def _histograms(cells: _Ints, counts: _Ints, size: int) -> pa.Array:
    """From cells in order."""
    entries = pa.StructArray.from_arrays(
        [((cells & 0xFFFF) + tables.ZERO_BUCKET).astype(np.int16), counts],
        fields=list(tables.HISTOGRAM_BUCKET),
    )
    return _lists(cells >> 16, entries, size)


def _step_runs(keeper: _Ints, step: _Ints, size: int) -> pa.Array:
    """For each of `size` rows, the steps that it keeps as runs. A step with keeper -1 is none."""
    differs = np.append(True, (keeper[1:] != keeper[:-1]) | (step[1:] != step[:-1]))
    wanted = np.flatnonzero(differs & (keeper >= 0))
    order = wanted[np.lexsort((step[wanted], keeper[wanted]))]
    keeper, step = keeper[order], step[order]
    begins = np.ones(len(step), bool)
    begins[1:] = (keeper[1:] != keeper[:-1]) | (np.diff(step).view(np.uint64) > 1)
    runs = pa.StructArray.from_arrays(
        [step[begins], step[np.roll(begins, -1)]], fields=list(tables.STEP_RUN)
    )
    return _lists(keeper[begins], runs, size)


def _factorise(values: pa.Array) -> tuple[_Ints, int]:
    """A small number for each distinct value, NULL included, and how many numbers there are."""
    if values.null_count == len(values):
        return np.zeros(len(values), np.int64), min(len(values), 1)
    if not pa.types.is_dictionary(values.type):
        values = values.dictionary_encode()
    size = len(values.dictionary)
    return numbers(values.indices, size).astype(np.int64), size + (values.null_count > 0)


class Groups:
    """Rows grouped by their keys. Text is never hashed again: the decoder's codes are the keys."""

    def __init__(self, keys: list[pa.Array]) -> None:
        combined, combinations = _factorise(keys[0])
        for key in keys[1:]:
            codes, size = _factorise(key)
            if size == 1:
                continue
            if combinations * size >= 2**63:
                combined, combinations = _factorise(pa.array(combined))
            combined, combinations = combined * size + codes, combinations * size
        self.of_row, self.size = _factorise(pa.array(combined))

    def reduce(self, operation: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
        result = np.zeros(self.size, values.dtype)
        if operation is not np.add:
            result[self.of_row] = values  # any member will do to start from
        operation.at(result, self.of_row, values)
        return result

    def total(self, values: NDArray[Any]) -> NDArray[Any]:
        return _totals(lambda some: self.reduce(np.add, some), values)

    def count(self, flags: pa.Array) -> _Ints:
        return np.bincount(self.of_row[flags.to_numpy(zero_copy_only=False)], minlength=self.size)

    def sum_of_known(self, values: pa.Array) -> pa.Array:
        """NULL for a group in which every value is."""
        if values.null_count == len(values):
            return pa.nulls(self.size, values.type)
        sums = self.total(numbers(values, 0))
        return pa.array(
            sums, mask=self.count(values.is_valid()) == 0 if values.null_count else None
        )

    def extreme_of_known(self, operation: np.ufunc, values: pa.Array) -> pa.Array:
        neutral = tables.TOO_LARGE if operation is np.minimum else -tables.TOO_LARGE - 1
        known = self.count(values.is_valid()) > 0
        return pa.array(self.reduce(operation, numbers(values, neutral)), mask=~known)

    def histograms(self, buckets: _Ints) -> pa.Array:
        cells = np.sort(_cell(self.of_row, buckets))
        starts = _run_starts(cells)
        return _histograms(cells[starts], np.diff(starts, append=len(cells)), self.size)
