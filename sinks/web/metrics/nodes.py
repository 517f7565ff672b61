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

_SUMS = ("total_time_ns", "self_time_ns", "error_count", "memory_allocated")

_NODES = f"""
    CREATE OR REPLACE TEMP TABLE _nodes AS
    SELECT
        service AS stored_service, version AS stored_version, kind AS stored_kind,
        name AS stored_name, max(window_ns) AS last_ns,
        {", ".join(f"sum(nullif({name}, {tables.TOO_LARGE})) AS {name}" for name in _SUMS)},
        coalesce(service, '') AS service, coalesce(version, '') AS version,
        coalesce(name, '') AS name,
        if(kind IN ('range', 'gpu_range', 'kernel', 'memcpy', 'memset', 'runtime', 'compile'),
           kind, 'span') AS kind
    FROM _rollups GROUP BY 1, 2, 3, 4"""

_CANDIDATES = """
    SELECT service, version, max(last_ns) / 1e9 AS last,
           max_by((kind, name, share), share, $names + 1)
    FROM (
        SELECT *, coalesce(total_time_ns, 9e18) + 1 AS ns,
               ns / sum(ns) OVER (PARTITION BY service, version, kind) AS share
        FROM _nodes
    )
    GROUP BY ALL ORDER BY last DESC, service, version"""

_SERIES = f"""
    CREATE OR REPLACE TEMP TABLE _series AS
    SELECT *, dense_rank() OVER (ORDER BY service, version, kind, name) AS series
    FROM (
        SELECT n.* REPLACE (
            if(release IS NULL, '{OTHER}', n.service) AS service,
            if(release IS NULL, '{OTHER}', n.version) AS version,
            coalesce(own.name, '{OTHER}') AS name
        )
        FROM _nodes AS n
        LEFT JOIN (SELECT DISTINCT service, version, true AS release FROM _own) AS releases
            ON n.service = releases.service AND n.version = releases.version
        LEFT JOIN _own AS own ON n.service = own.service AND n.version = own.version
            AND n.kind = own.kind AND n.name = own.name
    )"""

_TOTALS = f"""
    SELECT series, service, version, kind, name, {", ".join(f"sum({name})" for name in _SUMS)}
    FROM _series GROUP BY ALL ORDER BY series"""

# There are many more cells than rows, so they are grouped by two numbers and nothing else.
_BUCKETS = f"""
    SELECT series,
           least(greatest(ceil(bucket / {tables.BUCKETS_PER_DOUBLING})::INTEGER
                          - {_DOUBLINGS.start}, 0), {len(_DOUBLINGS)}),
           sum(count)
    FROM (
        SELECT series, cell.bucket AS bucket, sum(cell.count) AS count
        FROM (
            SELECT series, unnest(histogram) AS cell
            FROM _rollups AS r JOIN _series
              ON r.service IS NOT DISTINCT FROM stored_service
             AND r.version IS NOT DISTINCT FROM stored_version
             AND r.kind IS NOT DISTINCT FROM stored_kind AND r.name IS NOT DISTINCT FROM stored_name
        )
        GROUP BY ALL
    )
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
        rows.execute(_NODES)
        for service, version, last, nodes in rows.execute(_CANDIDATES, {"names": names}).fetchall():
            release = self._admit(key_of(service, version), min(last, now) if whole else now, now)
            if release is None:
                continue
            for kind, name, share in nodes:
                room = names if share >= _LARGE_SHARE else names - names // _RESERVED_PART
                if len(release.named) < room and name != OTHER:
                    release.named.setdefault(key_of(kind, name), _Series())

        rows.register("_own", self._own()).execute(_SERIES)
        histograms = defaultdict(list)
        for number, *cell in rows.execute(_BUCKETS).fetchall():
            histograms[number].append(cell)
        merge = max if whole else operator.add
        for number, service, version, kind, name, *sums in rows.execute(_TOTALS).fetchall():
            release = self.releases.setdefault(key_of(service, version), _Release())
            table = release.others if name == OTHER else release.named
            series = table.setdefault(key_of(kind, name), _Series())
            for at, amount in enumerate(sums):
                if amount is not None:
                    series.sums[at] = merge(series.sums[at] or 0, max(amount, 0))
            for at, count in histograms[number]:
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
