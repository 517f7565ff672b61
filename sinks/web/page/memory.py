"""The memory chart: for each allocator, the most that any one process had in use on one device."""

import numpy as np

from gputrail.sinks.store import Store
from gputrail.sinks.web.page.scope import Json, Scope, Stretch, window_of

_LEVELS = """
    SELECT process, device, allocator, window_ns AS time_ns, peak_bytes, last_bytes, last_ns,
           0 AS tie
    FROM _levels WHERE {labelled} AND window_ns < {until_ns}
"""

# What pipeline/levels.py reads.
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
        FROM device_readings
    )
    WHERE size IS NOT NULL AND {chosen}
"""


def _readings(stretch: Stretch) -> str:
    scope = stretch.scope
    if not stretch.is_close_up:
        return _LEVELS.format(labelled=scope.labelled, until_ns=scope.until_ns)
    raw = Scope(scope.service, scope.version, window_of(scope.since_ns), scope.until_ns)
    before = _LEVELS.format(labelled=scope.labelled, until_ns=raw.since_ns)
    return f"{before} UNION ALL {_GAUGES.format(chosen=raw.where('time_ns'))}"


def memory(store: Store, stretch: Stretch) -> Json | None:
    steps = stretch.steps()
    layers = stretch.scope.ask(
        store,
        f"""
        SELECT process, allocator, device IS NULL, list(place), list(peak), list(last) FROM (
            SELECT
                process, device, allocator,
                if(time_ns < {stretch.scope.since_ns}, -1, {steps.index("time_ns")}) AS place,
                max(peak_bytes) AS peak, arg_max(last_bytes, (last_ns, tie)) AS last
            FROM ({_readings(stretch)})
            GROUP BY ALL
        )
        GROUP BY process, device, allocator
        """,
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
