"""The memory chart: for each allocator, the most that any one process had in use on one device."""

from dataclasses import replace

import numpy as np

from gputrail.schemas.store.tables import COARSE_WINDOW_NS
from gputrail.sinks.query.store import Store
from gputrail.sinks.web.page.scope import Json, Stretch, window_of

_LEVELS = """
    SELECT process, device, allocator, window_ns AS time_ns, peak_bytes, last_bytes, last_ns,
           0 AS tie
    FROM _levels WHERE {labelled} AND window_ns < {until_ns}
"""

# What pipeline/stages/memory_use.py reads.
_GAUGES = """
    SELECT process, device, allocator, time_ns, size, size, time_ns, tie FROM (
        SELECT process, device, 'registered' AS allocator, start_ns AS time_ns,
               in_use_bytes AS size, span_id AS tie, service, version
        FROM _spans
        UNION ALL
        SELECT process, device, allocator, time_ns, allocated_bytes, 0, service, version
        FROM allocator_readings
        UNION ALL
        SELECT process, device, 'device', time_ns, memory_used_bytes, 0, service, version
        FROM device_readings WHERE device IS NOT NULL
    )
    WHERE size IS NOT NULL AND {chosen}
"""


def _from_before_levels(store: Store, stretch: Stretch) -> list[str]:
    """The processes that a release with no levels stored. Its rollups have no `steps` either."""
    scope = stretch.scope.whole_windows()
    ages = "SELECT process, bool_or(steps IS NULL) FROM _rollups WHERE {} GROUP BY process"
    is_old = dict(scope.ask(store, ages.format(scope.where("window_ns"))))
    if idle := [process for process in stretch.lives if process not in is_old]:
        born_ns = window_of(min(stretch.lives[process][0] for process in idle), COARSE_WINDOW_NS)
        theirs = f"{scope.labelled} AND window_ns >= {born_ns} AND process IN $idle::VARCHAR[]"
        is_old |= scope.ask(store, ages.format(theirs), idle=idle)
    # One with no rollups at all has no such sign, and is taken to be as old as its oldest peer.
    usual = any(is_old.values())
    return [process for process in stretch.lives if is_old.get(process, usual)]


def _readings(stretch: Stretch, old: list[str]) -> str:
    """Levels, and raw spans for a close-up and for `$old`. A reading in both does no harm."""
    scope = stretch.scope
    levels_until_ns = scope.whole_windows().since_ns if stretch.is_close_up else scope.until_ns
    parts = [_LEVELS.format(labelled=scope.labelled, until_ns=levels_until_ns)]
    if stretch.is_close_up:
        recent = replace(scope, since_ns=levels_until_ns)
        parts.append(_GAUGES.format(chosen=recent.where("time_ns")))
    if old:
        lived = replace(scope, since_ns=min(stretch.lives[process][0] for process in old))
        theirs = f"{lived.where('time_ns')} AND process IN $old::VARCHAR[]"
        parts.append(_GAUGES.format(chosen=theirs))
    return " UNION ALL ".join(parts)


def memory(store: Store, stretch: Stretch) -> Json | None:
    steps, old = stretch.steps(), _from_before_levels(store, stretch)
    layers = stretch.scope.ask(
        store,
        f"""
        SELECT process, allocator, device IS NULL, list(place), list(peak), list(last) FROM (
            SELECT
                process, device, allocator,
                if(time_ns < {stretch.scope.since_ns}, -1, {steps.index("time_ns")}) AS place,
                max(peak_bytes) AS peak, arg_max(last_bytes, (last_ns, tie)) AS last
            FROM ({_readings(stretch, old)})
            GROUP BY ALL
        )
        GROUP BY process, device, allocator
        """,
        **({"old": old} if old else {}),
    )
    peaks: dict[tuple[str, bool], list[float]] = {}
    for process, allocator, on_host, places, most, last in layers:
        if process not in stretch.lives:
            continue
        # Slot 0 is the time before the chart. A level holds until the next, or the process's end.
        slots = np.array(places) + 1
        peak, left = np.full((2, len(steps) + 1), np.nan)
        peak[slots], left[slots] = most, last
        held = left[np.maximum.accumulate(np.where(np.isnan(left), 0, np.arange(len(left))))]
        held[[edge > stretch.lives[process][1] for edge in steps.edges]] = np.nan
        line = np.fmax(peak[1:], held[:-1])
        key = allocator or "unnamed", on_host
        peaks[key] = np.fmax(line, peaks.get(key, line)).tolist()
    lines = [
        {
            "allocator": allocator,
            "on_host": on_host,
            "bytes": [None if np.isnan(size) else size for size in line],
        }
        for (allocator, on_host), line in sorted(peaks.items())
    ]
    return {"edges": steps.offsets(), "lines": lines} if lines else None
