"""The GPU's chart: time at work, as a share of the time that the devices' processes lived.

A close-up has the time in which any work ran. Rollups have only sums, in which streams that run at
once count twice. A pair is one process on one device, as processes see only their own work.
"""

import numpy as np
from numpy.typing import NDArray

from gputrail.schemas.store.rows import WINDOW_NS
from gputrail.sinks.query.store import Store
from gputrail.sinks.web.page.scope import Json, TimeAxis, TimeRange, fetch

_Floats = NDArray[np.float64]
# Each pair's process, the time of each category of work in each bin, and more for the reply.
_Spent = tuple[list[str], _Floats, Json]

_CATEGORIES = ("compute", "whole graphs", "communication", "copies")
_GRAPHS, _COMMUNICATION = 1, 2
_CATEGORY = f"""
    CASE WHEN kind = 'memcpy' THEN 3
         WHEN _is_whole_graph(kind, name) THEN {_GRAPHS}
         WHEN kind = 'kernel' AND _communicates(name) THEN {_COMMUNICATION}
         ELSE 0 END
"""


def gpu_time(store: Store, time_range: TimeRange) -> Json | None:
    axis = time_range.axis()
    pairs, spent, more = (_busy if time_range.is_close_up else _summed)(store, time_range, axis)
    if not pairs:
        return None
    edges, origin = np.array(axis.offsets(), np.float64), axis.edges[0]
    lived = np.zeros(len(axis))
    for process in pairs:
        first, last = time_range.lifetimes.get(process, time_range.shown)
        lived += np.diff(np.clip(edges, first - origin, last - origin))
    shares = {
        category: [ns / whole if whole else None for ns, whole in zip(row, lived, strict=True)]
        for category, row in _labelled(spent).items()
    }
    totals = {"total": spent.sum(), "lived": lived.sum(), "pairs": len(pairs)}
    return {"edges": axis.offsets(), "shares": shares} | totals | more


def _labelled(spent: _Floats) -> dict[str, _Floats]:
    """Whole graphs are listed only if there are any. They may hold communication too."""
    labels = list(_CATEGORIES)
    if spent[_GRAPHS].any():
        labels[_COMMUNICATION] += " outside graphs"
    else:
        del labels[_GRAPHS]
        spent = np.delete(spent, _GRAPHS, axis=0)
    return dict(zip(labels, spent, strict=True))


def _summed(store: Store, time_range: TimeRange, axis: TimeAxis) -> _Spent:
    """Work counts in the bin where it began, unless it outlasts a window."""
    long_pairs, spent = _spread(store, time_range, axis)
    # A coarser row would hide its short work with the long.
    rows = time_range.rows if long_pairs else time_range.node_rows(axis.bin_ns)
    work = f"{rows} WHERE _is_gpu_work(kind) AND max_time_ns <= {WINDOW_NS}"
    for category, at, time_ns in fetch(
        store,
        f"""
        WITH sums AS MATERIALIZED (
            SELECT kind, name, {axis.bin_of("time_ns")} AS bin, sum(total_time_ns) AS ns
            FROM {work} GROUP BY ALL
        )
        SELECT category, bin, sum(ns)::DOUBLE
        FROM sums
        JOIN (SELECT *, {_CATEGORY} AS category FROM (SELECT DISTINCT kind, name FROM sums))
            USING (kind, name)
        GROUP BY ALL
        """,
    ):
        spent[category, at] += time_ns
    pairs = {*fetch(store, f"SELECT DISTINCT process, device FROM {work}")}
    return [process for process, _ in pairs | long_pairs], spent, {"spread": bool(long_pairs)}


def _spread(
    store: Store, time_range: TimeRange, axis: TimeAxis
) -> tuple[set[tuple[str, int]], _Floats]:
    """Returns the pairs and the time of the rollups that hold an execution longer than a window.

    A rollup does not say when in its window that began, so it is taken to begin as early as it can.
    The rollup's other executions are spread over their mean length, or else over a window.
    """
    scope, origin = time_range.scope, axis.edges[0]
    rows = fetch(
        store,
        f"""
        SELECT process, device, window_ns, {_CATEGORY}, max_time_ns::DOUBLE,
               (total_time_ns - max_time_ns)::DOUBLE, greatest(execution_count - 1, 1)
        FROM _rollups
        WHERE {scope.labelled} AND _is_gpu_work(kind) AND window_ns < {scope.until_ns}
          AND max_time_ns > {WINDOW_NS} AND max_time_ns > {scope.since_ns} - window_ns
        """,
    )
    spent = np.zeros((len(_CATEGORIES), len(axis)))
    if rows:
        began = {process: first for process, (first, _) in time_range.lifetimes.items()}
        start = np.array(
            [max(at, began.get(process, at)) - origin for process, _, at, *_ in rows], float
        )
        category, longest, rest, other_count = np.array([row[3:] for row in rows], float).T
        length = np.maximum(rest / other_count, WINDOW_NS)
        so_far = [
            np.bincount(
                category.astype(int),
                np.clip(edge - start, 0, longest) + rest * np.clip((edge - start) / length, 0, 1),
                len(_CATEGORIES),
            )
            for edge in axis.offsets()
        ]
        spent += np.diff(so_far, axis=0).T
    return {(process, device) for process, device, *_ in rows}, spent


def _busy(store: Store, time_range: TimeRange, axis: TimeAxis) -> _Spent:
    """A category counts only while none of the earlier ones runs.

    `span` is that of the view gpu_timeline, summed: from each pair's first work to its last.
    """
    scope, origin = time_range.scope, axis.edges[0]
    devices = store.sql(
        f"""
        WITH _shown AS (
            SELECT process AS process_number, device, step, correlation_id, start_ns AS from_ns,
                   start_ns + duration_ns AS to_ns, {_CATEGORY} AS category, category = 3 AS copies,
                   category = {_COMMUNICATION} AS communicates, category = {_GRAPHS} AS is_graph,
                   false AS follows_folded
            FROM _spans WHERE {scope.overlapping(store)} AND _is_gpu_work(kind)
              AND duration_ns IS NOT NULL
        )
        SELECT process_number, list((from_ns - {origin})::DOUBLE), list(compute_ns::DOUBLE),
               list(graph_ns::DOUBLE), list(comm_ns::DOUBLE), list(memcpy_ns::DOUBLE)
        FROM _sliced('_shown') GROUP BY process_number, device
        """,
    ).to_arrow_table()
    edges = np.array(axis.offsets(), np.float64)
    covered = np.zeros((len(_CATEGORIES) + 1, len(axis)))
    span_ns = 0.0
    for lists in zip(*devices.columns[1:], strict=True):
        slices = np.stack([values.values.to_numpy() for values in lists])
        slices = slices[:, np.lexsort((slices[1:].max(axis=0), slices[0]))]
        start, lengths = slices[0], np.maximum.accumulate(slices[1:])
        span_ns += min(start[-1] + lengths[-1, -1], edges[-1]) - max(start[0], 0)
        covered[1:] += [_binned(start, length, edges) for length in lengths]
    return devices["process_number"].to_pylist(), np.diff(covered, axis=0), {"span": span_ns}


def _binned(start: _Floats, length: _Floats, edges: _Floats) -> _Floats:
    """Returns how much of each bin the intervals cover. They are in order, and do not overlap."""
    at = np.maximum(np.searchsorted(start, edges, "right") - 1, 0)
    so_far: _Floats = np.cumsum(length)[at] - length[at] + np.clip(edges - start[at], 0, length[at])
    return np.diff(so_far)
