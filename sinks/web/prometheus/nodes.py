"""Each node's totals and histogram, from rollups, under a bounded number of labels."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyConnection
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

from gputrail.schemas.store import tables
from gputrail.sinks.web.prometheus.labels import OTHER, key_of, labels_of

# Powers of two, from 512 ns to 69 s. Rollups have these same edges, so each count is exact.
_DOUBLINGS = range(9, 37)
_EDGES = [*(repr(2**doubling / 1e9) for doubling in _DOUBLINGS), "+Inf"]

MAX_RELEASES = 16
_IDLE_SECONDS = 600

# Places go by recent time. A node needs this many times another's share to take its place, so that
# two of a size do not take turns.
_HALF_LIFE_SECONDS = 600
_LEAD = 2
# Shares are of a kind's time and this part of all time, so that a kind that has gone quiet yields.
_PART_OF_ALL = 0.01
# Of the nodes with no place, this many more than there are places are remembered.
_SPARE = 200

_NO_WINDOW = -1

_SUMS = ("total_time_ns", "self_time_ns", "error_count", "memory_allocated")

# No row says when it arrived. But one that is later than all that was counted is surely new.
_LATER = """
    SELECT r.* FROM _rollups AS r
    LEFT JOIN _marks AS m
        ON coalesce(r.service, '') = m.service AND coalesce(r.version, '') = m.version
    WHERE coalesce(window_ns, 0) > coalesce(m.last_window_ns, {otherwise})"""

_NODES = f"""
    CREATE OR REPLACE TEMP TABLE _nodes AS
    SELECT
        service AS stored_service, version AS stored_version, kind AS stored_kind,
        name AS stored_name, coalesce(max(window_ns), 0) AS last_ns,
        {", ".join(f"sum(nullif({name}, {tables.TOO_LARGE})) AS {name}" for name in _SUMS)},
        coalesce(service, '') AS service, coalesce(version, '') AS version,
        coalesce(name, '') AS name,
        if((_has_duration(kind) AND kind != 'span'),
           kind, 'span') AS kind
    FROM _chosen GROUP BY 1, 2, 3, 4"""

_RELEASES = """
    SELECT service, version, max(last_ns) AS last FROM _nodes
    GROUP BY ALL ORDER BY last DESC, service, version"""

# The largest, and those that have been weighed before.
_CANDIDATES = """
    SELECT service, version, list((kind, name, ns, kind_ns) ORDER BY place)
    FROM (
        SELECT *, row_number() OVER (
            PARTITION BY service, version ORDER BY ns / kind_ns DESC, kind, name
        ) AS place
        FROM (
            SELECT *, sum(ns) OVER (PARTITION BY service, version, kind) AS kind_ns
            FROM (
                SELECT service, version, kind, name,
                       sum(greatest(coalesce(total_time_ns, 9e18), 0) + 1)::DOUBLE AS ns
                FROM _nodes SEMI JOIN _weighed USING (service, version) GROUP BY ALL
            )
        )
    )
    LEFT JOIN (SELECT *, true AS is_weighed FROM _weighed) USING (service, version, kind, name)
    WHERE place <= $most OR is_weighed
    GROUP BY service, version"""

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
            FROM _chosen AS r JOIN _series
              ON r.service IS NOT DISTINCT FROM stored_service
             AND r.version IS NOT DISTINCT FROM stored_version
             AND r.kind IS NOT DISTINCT FROM stored_kind AND r.name IS NOT DISTINCT FROM stored_name
        )
        GROUP BY ALL
    )
    GROUP BY ALL"""


def _choose(rows: DuckDBPyConnection, rollups: str) -> None:
    rows.execute(f"CREATE OR REPLACE TEMP VIEW _chosen AS {rollups}").execute(_NODES)


def _from_rows(rows: list[list[Any]], schema: pa.Schema) -> pa.Table:
    return pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in rows], schema)


def _table(nodes: dict[str, Iterable[str]]) -> pa.Table:
    """Each release's nodes. One that has none still has a row."""
    rows = [
        json.loads(key) + json.loads(node)
        for key, own in nodes.items()
        for node in own or [key_of(None, None)]
    ]
    names = "service", "version", "kind", "name"
    return _from_rows(rows, pa.schema([(name, pa.string()) for name in names]))


@dataclass
class _Series:
    sums: list[int | None] = field(default_factory=lambda: [None] * len(_SUMS))
    buckets: list[int] = field(default_factory=lambda: [0] * len(_EDGES))
    is_sole: bool = False  # none of its node's work has been counted in another series

    def add(self, more: "_Series") -> None:
        for at, amount in enumerate(more.sums):
            if amount is not None:
                self.sums[at] = (self.sums[at] or 0) + amount
        self.buckets = [sum(pair) for pair in zip(self.buckets, more.buckets, strict=True)]

    def rise_to(self, total: "_Series") -> None:
        for at, amount in enumerate(total.sums):
            if amount is not None:
                self.sums[at] = max(self.sums[at] or 0, amount)
        self.buckets = list(map(max, self.buckets, total.buckets))


@dataclass
class _Release:
    """A version of a service."""

    active: float = 0
    last_window_ns: int = _NO_WINDOW  # no later one has been counted
    all_named: bool = False  # all its work that has been counted is in `named`
    named: dict[str, _Series] = field(default_factory=dict)  # by kind and name
    others: dict[str, _Series] = field(default_factory=dict)  # the same, with OTHER as the name
    # Those that lost their place. One that gets it back goes on from where it stood.
    resting: dict[str, _Series] = field(default_factory=dict)
    # Time that fades, by node and by kind, as it was at `weighed`.
    node_ns: dict[str, float] = field(default_factory=dict)
    kind_ns: dict[str, float] = field(default_factory=dict)
    weighed: float = 0

    def weigh(self, nodes: list[tuple[str, str, float, float]], now: float) -> None:
        left = 0.5 ** (max(now - self.weighed, 0) / _HALF_LIFE_SECONDS)
        self.weighed = now
        self.node_ns = {node: ns * left for node, ns in self.node_ns.items()}
        self.kind_ns = {kind: ns * left for kind, ns in self.kind_ns.items()}
        for kind, ns in {kind: kind_ns for kind, _, _, kind_ns in nodes}.items():
            self.kind_ns[kind] = self.kind_ns.get(kind, 0) + ns
        for kind, name, ns, _ in nodes:
            if name != OTHER:
                node = key_of(kind, name)
                self.node_ns[node] = self.node_ns.get(node, 0) + ns

    def give_places(self, names: int, running: Iterable[str] = ()) -> None:
        """A series that makes way just ends. Added to OTHER, it would read as a burst of work."""
        floor = _PART_OF_ALL * sum(self.kind_ns.values())

        def claim(node: str) -> float:
            share = self.node_ns[node] / (self.kind_ns[json.loads(node)[0]] + floor)
            return share * _LEAD if node in self.named else share

        ranked = sorted(self.node_ns, key=claim, reverse=True)
        wanting = {*self.named, *running}
        placed = dict.fromkeys([node for node in ranked if node in wanting][:names])
        for node in [node for node in self.named if node not in placed]:
            self.resting[node] = series = self.named.pop(node)
            series.is_sole = self.all_named = False
        for node in placed:
            if node not in self.named:
                self.named[node] = self.resting.pop(node, _Series(is_sole=self.all_named))
        for node in [node for node in ranked if node not in placed][names + _SPARE :]:
            del self.node_ns[node]
            self.resting.pop(node, None)


_OTHER_RELEASE = key_of(OTHER, OTHER)


@dataclass
class Nodes:
    releases: dict[str, _Release] = field(default_factory=dict)
    last_other_window_ns: int = _NO_WINDOW  # of the releases that made way, or found no room

    def count(self, rows: DuckDBPyConnection, names: int, now: float, whole: bool) -> None:
        """Add these rollups. If they are the `whole` store's, add only what is surely new.

        The store's totals say nothing of how a node's work was divided between its own series and
        OTHER, so only a series that has had all of it may rise to them.
        """
        is_recount = whole and bool(self.releases)
        if is_recount:
            rows.register("_marks", self._marks())
        later = _LATER.format(otherwise=self.last_other_window_ns)
        _choose(rows, later if is_recount else "FROM _rollups")
        self._add(rows, names, now, whole)
        if is_recount:
            _choose(rows, "FROM _rollups")
            for key, node, total in self._totals(rows):
                series = self.releases.get(key, _Release()).named.get(node)
                if series is not None and series.is_sole:
                    series.rise_to(total)

    def _add(self, rows: DuckDBPyConnection, names: int, now: float, whole: bool) -> None:
        windows = {key_of(*labels): ns for *labels, ns in rows.execute(_RELEASES).fetchall()}
        before_ns = self.last_other_window_ns
        for key in sorted(windows, key=lambda key: key not in self.releases):
            self._admit(key, min(windows[key] / 1e9, now) if whole else now, now, before_ns)

        rows.register("_weighed", _table({k: r.node_ns for k, r in self._held().items()}))
        for *labels, nodes in rows.execute(_CANDIDATES, {"most": names + _SPARE}).fetchall():
            release = self.releases[key_of(*labels)]
            release.weigh(nodes, now)
            release.give_places(names, [key_of(*node[:2]) for node in nodes])

        for key, node, more in self._totals(rows):
            release = self.releases.setdefault(key, _Release())
            if node in release.named:
                release.named[node].add(more)
            else:
                release.others.setdefault(node, _Series()).add(more)
                release.all_named = False
        held = self._held()
        for key, window_ns in windows.items():
            if key in held:
                held[key].last_window_ns = max(held[key].last_window_ns, window_ns)
            else:
                self.last_other_window_ns = max(self.last_other_window_ns, window_ns)

    def _totals(self, rows: DuckDBPyConnection) -> list[tuple[str, str, _Series]]:
        """The chosen rollups, by the release and the node under which they count today."""
        rows.register("_own", _table({k: r.named for k, r in self._held().items()}))
        rows.execute(_SERIES)
        found: defaultdict[int, _Series] = defaultdict(_Series)
        for number, at, count in rows.execute(_BUCKETS).fetchall():
            found[number].buckets[at] = count
        totals = []
        for number, service, version, kind, name, *sums in rows.execute(_TOTALS).fetchall():
            found[number].sums = [amount and max(amount, 0) for amount in sums]
            totals.append((key_of(service, version), key_of(kind, name), found[number]))
        return totals

    def keep_at_most(self, names: int) -> None:
        """For when the setting has been lowered."""
        for release in self._held().values():
            release.give_places(names)

    def _admit(self, key: str, active: float, now: float, counted_ns: int) -> None:
        """Up to `counted_ns`, a new one's work may have been counted elsewhere."""
        if key == _OTHER_RELEASE:
            return
        if key not in self.releases:
            held = self._held()
            if len(held) >= MAX_RELEASES:
                idlest = min(held, key=lambda known: held[known].active)
                if held[idlest].active >= min(active, now - _IDLE_SECONDS):
                    return
                last_ns = self.releases.pop(idlest).last_window_ns
                self.last_other_window_ns = max(self.last_other_window_ns, last_ns)
            self.releases[key] = _Release(0, counted_ns, all_named=counted_ns == _NO_WINDOW)
        self.releases[key].active = max(self.releases[key].active, active)

    def _held(self) -> dict[str, _Release]:
        return {key: release for key, release in self.releases.items() if key != _OTHER_RELEASE}

    def _marks(self) -> pa.Table:
        schema = pa.schema(
            [("service", pa.string()), ("version", pa.string()), ("last_window_ns", pa.int64())]
        )
        rows = [[*json.loads(key), held.last_window_ns] for key, held in self._held().items()]
        return _from_rows(rows, schema)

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
