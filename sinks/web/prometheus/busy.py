"""The time in which each process had work on each device, as `gpu_timeline.busy_ns` has it.

Folded work has only a sum, which counts as far as it fits in the time that raw work left free.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from duckdb import DuckDBPyConnection
from prometheus_client.core import CounterMetricFamily, Metric

from gputrail.sinks.web.prometheus.coverage import Coverage
from gputrail.sinks.web.prometheus.labels import OTHER, key_of, labels_of
from gputrail.sinks.web.prometheus.processes import PROCESS_LABELS, Process

MAX_SERIES = 16_384
_IDLE_SECONDS = 3600

# Shared among the devices, at 24 bytes each.
_SOLID_BLOCKS = 2_000_000
_ROWS_AT_ONCE = 1_000_000

_WORK = """
    SELECT process, coalesce(device, -1) AS device, start_ns, start_ns + duration_ns AS end_ns
    FROM _spans
    WHERE _is_gpu_work(kind) AND duration_ns IS NOT NULL
      AND folded IS NOT TRUE"""

_FOLDED_WORK = """
    SELECT process, coalesce(device, -1), list(start_ns), list(end_ns), sum(total_time_ns)
    FROM _folded WHERE _is_gpu_work(kind) GROUP BY ALL"""


@dataclass
class _Series:
    busy_ns: int = 0
    active: float = 0
    folded_ns: int = 0


@dataclass
class Busy:
    series: dict[str, _Series] = field(default_factory=dict)
    # By process and device. It is all that a restart keeps of a Coverage.
    counted_until: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._covered = {key: Coverage(until) for key, until in self.counted_until.items()}

    def count(self, rows: DuckDBPyConnection, processes: Mapping[str, Process], now: float) -> None:
        for batch in rows.sql(_WORK).to_arrow_reader(_ROWS_AT_ONCE):
            names, devices = (column.dictionary_encode() for column in batch.columns[:2])
            start, end = (column.to_numpy() for column in batch.columns[2:])
            pairs = names.indices.to_numpy() * np.int64(len(devices.dictionary))
            pairs += devices.indices.to_numpy()
            order = np.argsort(pairs, kind="stable")
            for own in np.split(order, np.flatnonzero(np.diff(pairs[order])) + 1):
                name, device = names[own[0]].as_py(), devices[own[0]].as_py()
                key = key_of(name, device)
                covered = self._covered.setdefault(key, Coverage())
                solid = min(max(_SOLID_BLOCKS // len(self._covered), 2048), 262_144)
                series = self._series(processes.get(name), device)
                series.busy_ns += covered.add(start[own], end[own], solid)
                series.active = now
                self.counted_until[key] = covered.until
        for name, device, starts, ends, work_ns in rows.sql(_FOLDED_WORK).fetchall():
            covered = self._covered.get(key_of(name, device), Coverage())
            busy_ns = min(work_ns, covered.room_in(np.array(starts), np.array(ends)))
            series = self._series(processes.get(name), device)
            series.busy_ns += busy_ns
            series.folded_ns += busy_ns
            series.active = now

    def _series(self, process: Process | None, device: int) -> _Series:
        key = key_of(*process.series, None if device < 0 else device) if process else ""
        if not key or (key not in self.series and len(self.series) >= MAX_SERIES):
            key = key_of(*[OTHER] * (len(PROCESS_LABELS) + 1))
        return self.series.setdefault(key, _Series())

    def forget(self, processes: Mapping[str, Process], now: float, live_since: float) -> None:
        """A live process keeps its series however long it is idle, which is worth seeing."""
        live = {tuple(p.series) for p in processes.values() if p.is_live(live_since)}
        self.series = {
            key: series
            for key, series in self.series.items()
            if series.active > now - _IDLE_SECONDS or tuple(json.loads(key)[:-1]) in live
        }
        for key, until in list(self.counted_until.items()):
            process = processes.get(json.loads(key)[0])
            if process is None:
                del self._covered[key], self.counted_until[key]
            elif process.arrived < now - _IDLE_SECONDS:
                self._covered[key] = Coverage(until)

    def families(self) -> Iterator[Metric]:
        counter = CounterMetricFamily(
            "gputrail_gpu_busy_seconds",
            "Time in which a process had a kernel, copy or memset running on a device. "
            "Work on several streams at once counts once.",
            labels=[*PROCESS_LABELS, "device"],
        )
        folded = CounterMetricFamily(
            "gputrail_gpu_busy_folded_seconds",
            "The part of the busy time that is from folded work. There, streams that ran at once "
            "may count twice.",
            labels=[*PROCESS_LABELS, "device"],
        )
        for key, series in self.series.items():
            counter.add_metric(labels_of(key), series.busy_ns / 1e9)
            folded.add_metric(labels_of(key), series.folded_ns / 1e9)
        yield from (counter, folded)
