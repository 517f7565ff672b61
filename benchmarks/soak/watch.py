"""What is measured while the soak runs. Each reading has the time at which it was taken."""

import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import gputrail
from gputrail.sinks.storage.backends.backend import LOG
from gputrail.sinks.storage.delta import DeltaStore

Series = dict[str, list[tuple[float, float]]]

_READ_SECONDS = 10
_RECENT_NS = 60 * 10**9
QUERIES = {
    "the last minute's totals": """SELECT name, sum(total_time_ns) FROM node_windows
        WHERE window_ns > $since GROUP BY ALL""",
    "a rank's last minute of spans": """SELECT count(*), sum(duration_ns) FROM spans
        WHERE start_ns > $since AND rank = 0""",
}


def _memory_mb(pid: int) -> float:
    """Returns a process's own memory and its rings, without the libraries that all share."""
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status))) * 1024 / 1e6


def _seen_up_to_ns(store: gputrail.Store, producers: int) -> int | None:
    """Returns the time up to which a query sees the steps of every producer."""
    [(count, until_ns)] = store.sql(
        """SELECT count(*), min(newest) FROM (
               SELECT max(start_ns) AS newest FROM spans WHERE start_ns > ? GROUP BY rank)""",
        [time.time_ns() - _RECENT_NS],
    ).fetchall()
    return until_ns if count == producers else None


def watch(folder: Path, pids: Mapping[str, Sequence[int]], seconds: float) -> Series:
    series: Series = defaultdict(list)

    def note(name: str, value: float) -> None:
        series[name].append((time.time(), value))

    log, store = DeltaStore(folder), gputrail.Store(folder)
    deadline, next_reading = time.monotonic() + seconds, 0.0
    version, seen_ns = log.version, None
    while time.monotonic() < deadline:
        time.sleep(0.2)
        note("worker, often", _memory_mb(*pids["worker"]))
        log.refresh()
        if log.version == version:
            continue
        version = log.version
        before_ns, seen_ns = seen_ns, _seen_up_to_ns(store, len(pids["producer"]))
        if before_ns is not None:  # the event after that one has waited the longest
            note("wait", (time.time_ns() - before_ns) / 1e9)
        if time.monotonic() < next_reading:
            continue
        next_reading = time.monotonic() + _READ_SECONDS
        for role, processes in pids.items():
            note(role, max(map(_memory_mb, processes)))
        note("files in use", len(log.data_files()))
        note("files on disk", len(log.backend.data_names()))
        note("files of the log", len(log.backend.names(LOG)))
        for name, query in QUERIES.items():
            began = time.perf_counter()
            with gputrail.Store(folder) as fresh:
                fresh.sql(query, {"since": time.time_ns() - _RECENT_NS}).fetchall()
            note(name, (time.perf_counter() - began) * 1000)
    store.close()
    return series
