"""The GPU's chart: time at work, as a share of the time that the devices' processes lived.

A close-up has the time in which any work ran. Rollups have only sums, in which streams that run at
once count twice. An owner is one process on one device: processes see only their own work.
"""

import numpy as np
from numpy.typing import NDArray

from gputrail.schemas.store.tables import WINDOW_NS
from gputrail.sinks.query.store import Store
from gputrail.sinks.web.page.scope import Json, Steps, Stretch

_Floats = NDArray[np.float64]
# Each owner's process, the time of each sort of work in each step, and more for the reply.
_Spent = tuple[list[str], _Floats, Json]

_SORTS = ("compute", "communication", "copies")
_SORT = "if(kind = 'memcpy', 2, if(kind = 'kernel' AND _communicates(name), 1, 0))"


def gpu_time(store: Store, stretch: Stretch) -> Json | None:
    steps = stretch.steps()
    owners, spent, more = (_busy if stretch.is_close_up else _summed)(store, stretch, steps)
    if not owners:
        return None
    edges, origin = np.array(steps.offsets(), np.float64), steps.edges[0]
    lived = np.zeros(len(steps))
    for process in owners:
        first, last = stretch.lives.get(process, stretch.shown)
        lived += np.diff(np.clip(edges, first - origin, last - origin))
    shares = {
        sort: [ns / whole if whole else None for ns, whole in zip(row, lived, strict=True)]
        for sort, row in zip(_SORTS, spent, strict=True)
    }
    totals = {"total": spent.sum(), "lived": lived.sum(), "pairs": len(owners)}
    return {"edges": steps.offsets(), "shares": shares} | totals | more


def _summed(store: Store, stretch: Stretch, steps: Steps) -> _Spent:
    """Work counts in the step where it began, unless it outlasts a window."""
    long_owners, spent = _spread(store, stretch, steps)
    work = f"{stretch.rows} WHERE _is_gpu_work(kind) AND max_time_ns <= {WINDOW_NS}"
    for sort, place, time_ns in stretch.scope.ask(
        store,
        f"""
        WITH sums AS MATERIALIZED (
            SELECT kind, name, {steps.index("time_ns")} AS place, sum(total_time_ns) AS ns
            FROM {work} GROUP BY ALL
        )
        SELECT sort, place, sum(ns)::DOUBLE
        FROM sums JOIN (SELECT *, {_SORT} AS sort FROM (SELECT DISTINCT kind, name FROM sums))
            USING (kind, name)
        GROUP BY ALL
        """,
    ):
        spent[sort, place] += time_ns
    owners = {*stretch.scope.ask(store, f"SELECT DISTINCT process, device FROM {work}")}
    return [process for process, _ in owners | long_owners], spent, {"spread": bool(long_owners)}


def _spread(store: Store, stretch: Stretch, steps: Steps) -> tuple[set[tuple[str, int]], _Floats]:
    """The owners and the time of rollups that hold an execution longer than a window.

    A rollup does not say when in its window that began, so it is taken to begin as early as it can.
    The rollup's other executions are spread over their mean length, or else over a window.
    """
    scope, origin = stretch.scope, steps.edges[0]
    rows = scope.ask(
        store,
        f"""
        SELECT process, device, window_ns, {_SORT}, max_time_ns::DOUBLE,
               (total_time_ns - max_time_ns)::DOUBLE, greatest(execution_count - 1, 1)
        FROM _rollups
        WHERE {scope.labelled} AND _is_gpu_work(kind) AND window_ns < {scope.until_ns}
          AND max_time_ns > {WINDOW_NS} AND max_time_ns > {scope.since_ns} - window_ns
        """,
    )
    spent = np.zeros((len(_SORTS), len(steps)))
    if rows:
        born = {process: first for process, (first, _) in stretch.lives.items()}
        start = np.array([max(at, born.get(who, at)) - origin for who, _, at, *_ in rows], float)
        sort, longest, rest, others = np.array([row[3:] for row in rows], float).T
        length = np.maximum(rest / others, WINDOW_NS)
        so_far = [
            np.bincount(
                sort.astype(int),
                np.clip(edge - start, 0, longest) + rest * np.clip((edge - start) / length, 0, 1),
                len(_SORTS),
            )
            for edge in steps.offsets()
        ]
        spent += np.diff(so_far, axis=0).T
    return {(process, device) for process, device, *_ in rows}, spent


def _busy(store: Store, stretch: Stretch, steps: Steps) -> _Spent:
    """Each sort counts only while none of the earlier ones runs. `span` is that of the view
    gpu_timeline, summed: from each owner's first work to the end of its last."""
    scope, origin = stretch.scope, steps.edges[0]
    devices = scope.sql(
        store,
        f"""
        SELECT process, list((start_ns - {origin})::DOUBLE), list(duration_ns::DOUBLE),
               list({_SORT})
        FROM _spans WHERE {scope.overlapping(store)} AND _is_gpu_work(kind)
          AND duration_ns IS NOT NULL
        GROUP BY process, device
        """,
    ).to_arrow_table()
    edges = np.array(steps.offsets(), np.float64)
    covered = np.zeros((len(_SORTS) + 1, len(steps)))
    span_ns = 0.0
    for lists in zip(*devices.columns[1:], strict=True):
        start, duration, sort = (values.values.to_numpy() for values in lists)
        span_ns += min((start + duration).max(), edges[-1]) - max(start.min(), 0)
        for last in range(len(_SORTS)):
            covered[last + 1] += _covered(start[sort <= last], duration[sort <= last], edges)
    return devices["process"].to_pylist(), np.diff(covered, axis=0), {"span": span_ns}


def _covered(start: _Floats, duration: _Floats, edges: _Floats) -> _Floats:
    """How much of each step the intervals cover."""
    if len(start) == 0:
        return np.zeros(len(edges) - 1)
    order = np.argsort(start)
    start = start[order]
    reach = np.maximum.accumulate(start + duration[order])
    own = np.minimum(reach, np.append(start[1:], np.inf)) - start  # until the next one starts
    at = np.maximum(np.searchsorted(start, edges, "right") - 1, 0)
    so_far: _Floats = np.cumsum(own)[at] - own[at] + np.clip(edges - start[at], 0, own[at])
    return np.diff(so_far)
