"""Each node's totals and histogram, from rollups, under a bounded number of labels."""

import json
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa
from duckdb import DuckDBPyConnection
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

from gputrail.schemas import tables
from gputrail.sinks.web.metrics.labels import OTHER, key_of, labels_of

# Powers of two, from 512 ns to 69 s. Rollups have these same edges, so each count is exact.
_DOUBLINGS = range(9, 37)
_EDGES = [*(repr(2**doubling / 1e9) for doubling in _DOUBLINGS), "+Inf"]

MAX_RELEASES = 16
_IDLE_SECONDS = 600

# A job's start-up runs many small kernels once. The last of the names are kept for what comes
# after it and has this share of its kind's time.
_RESERVED_PART = 4
_LARGE_SHARE = 0.01

_ROWS = """
    SELECT * REPLACE (
        coalesce(service, '') AS service, coalesce(version, '') AS version,
        coalesce(name, '') AS name,
        if(kind IN ('range', 'gpu_range', 'kernel', 'memcpy', 'memset', 'runtime', 'compile'),
           kind, 'span') AS kind
    ) FROM _rollups"""

_CANDIDATES = f"""
    WITH nodes AS (
        SELECT service, version, kind, name, sum(total_time_ns) + 1 AS ns, max(window_ns) AS last_ns
        FROM ({_ROWS}) GROUP BY ALL
    ), shares AS (
        SELECT *, ns / sum(ns) OVER (PARTITION BY service, version, kind) AS share FROM nodes
    )
    SELECT service, version, max(last_ns) / 1e9 AS last,
           max_by((kind, name, share), share, $names + 1)
    FROM shares GROUP BY ALL ORDER BY last DESC, service, version"""

_SERIES = f"""
    SELECT if(release IS NULL, '{OTHER}', r.service) AS service,
           if(release IS NULL, '{OTHER}', r.version) AS version,
           r.kind, coalesce(own.name, '{OTHER}') AS name,
           r.* EXCLUDE (service, version, kind, name)
    FROM ({_ROWS}) AS r
    LEFT JOIN (SELECT DISTINCT service, version, true AS release FROM _own) AS releases
        ON r.service = releases.service AND r.version = releases.version
    LEFT JOIN _own AS own ON r.service = own.service AND r.version = own.version
        AND r.kind = own.kind AND r.name = own.name"""

_SUMS = ("total_time_ns", "self_time_ns", "error_count", "memory_allocated")
_TOTALS = f"""
    SELECT service, version, kind, name,
           {", ".join(f"sum(nullif({name}, {tables.TOO_LARGE}))" for name in _SUMS)}
    FROM ({_SERIES}) GROUP BY ALL"""
_BUCKETS = f"""
    SELECT service, version, kind, name,
           least(greatest(ceil(cell.bucket / {tables.BUCKETS_PER_DOUBLING})::INTEGER
                          - {_DOUBLINGS.start}, 0), {len(_DOUBLINGS)}),
           sum(cell.count)
    FROM (SELECT service, version, kind, name, unnest(histogram) AS cell FROM ({_SERIES}))
    GROUP BY ALL"""


@dataclass
class _Series:
    sums: list[int | None] = field(default_factory=lambda: [None] * len(_SUMS))
    buckets: list[int] = field(default_factory=lambda: [0] * len(_EDGES))


@dataclass
class _Release:
    """A version of a service."""

    active: float = 0
    named: dict[str, _Series] = field(default_factory=dict)  # by kind and name
    others: dict[str, _Series] = field(default_factory=dict)  # the same, with OTHER as the name


_OTHER_RELEASE = key_of(OTHER, OTHER)


@dataclass
class Nodes:
    releases: dict[str, _Release] = field(default_factory=dict)

    def count(self, rows: DuckDBPyConnection, names: int, now: float, whole: bool) -> None:
        """Add these rollups. If they are the `whole` store's, rise to them instead."""
        for service, version, last, nodes in rows.execute(_CANDIDATES, {"names": names}).fetchall():
            release = self._admit(key_of(service, version), min(last, now) if whole else now, now)
            for kind, name, share in nodes if release else ():
                room = names if share >= _LARGE_SHARE else names - names // _RESERVED_PART
                if release and len(release.named) < room and name != OTHER:
                    release.named.setdefault(key_of(kind, name), _Series())

        rows.register("_own", self._own())
        totals, cells = rows.execute(_TOTALS).fetchall(), rows.execute(_BUCKETS).fetchall()
        histograms = defaultdict(list)
        for cell in cells:
            histograms[cell[:4]].append(cell[4:])
        merge = max if whole else operator.add
        for service, version, kind, name, *sums in totals:
            release = self.releases.setdefault(key_of(service, version), _Release())
            table = release.others if name == OTHER else release.named
            series = table.setdefault(key_of(kind, name), _Series())
            for at, amount in enumerate(sums):
                if amount is not None:
                    series.sums[at] = merge(series.sums[at] or 0, max(amount, 0))
            for at, count in histograms[service, version, kind, name]:
                series.buckets[at] = merge(series.buckets[at], count)

    def keep_at_most(self, names: int) -> None:
        """For when the setting has been lowered."""
        for release in self.releases.values():
            release.named = dict(list(release.named.items())[:names])

    def _admit(self, key: str, active: float, now: float) -> _Release | None:
        """A release that makes way just ends. Added to OTHER, it would read as a burst of work."""
        if key == _OTHER_RELEASE:
            return None
        if key not in self.releases:
            held = [known for known in self.releases if known != _OTHER_RELEASE]
            if len(held) >= MAX_RELEASES:
                idlest = min(held, key=lambda known: self.releases[known].active)
                if self.releases[idlest].active >= min(active, now - _IDLE_SECONDS):
                    return None
                del self.releases[idlest]
        release = self.releases.setdefault(key, _Release())
        release.active = max(release.active, active)
        return release

    def _own(self) -> pa.Table:
        names = "service", "version", "kind", "name"
        rows = [
            dict(zip(names, json.loads(key) + json.loads(node), strict=True))
            for key, release in self.releases.items()
            for node in release.named or [key_of(None, None)]
        ]
        return pa.Table.from_pylist(rows, pa.schema([(name, pa.string()) for name in names]))

    def families(self) -> Iterator[Metric]:
        names = "service", "version", "kind", "name"
        durations = HistogramMetricFamily(
            "gputrail_node_duration_seconds",
            "Executions of a node. Those that overlap or nest each count in full.",
            labels=names,
        )
        counters = [
            (CounterMetricFamily(f"gputrail_node_{name}", text, labels=names), per_unit)
            for name, per_unit, text in [
                ("self_seconds", 1e9, "A node's time in which no range inside it was running."),
                ("errors", 1, "Executions of a node that ended in an error."),
                ("allocated_bytes", 1, "Bytes allocated in a node, nested ranges included."),
            ]
        ]
        for key, release in self.releases.items():
            for node, series in (release.named | release.others).items():
                labels = labels_of(key) + labels_of(node)
                time_ns, *sums = series.sums
                buckets, below = [], 0
                for edge, count in zip(_EDGES, series.buckets, strict=True):
                    buckets.append((edge, below := below + count))
                durations.add_metric(labels, buckets, (time_ns or 0) / 1e9)
                for (counter, per_unit), amount in zip(counters, sums, strict=True):
                    if amount is not None:
                        counter.add_metric(labels, amount / per_unit)
        yield durations
        yield from (counter for counter, _ in counters)
