"""What the ledger says: which processes live, how late their batches are, and what was lost."""

import operator
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from duckdb import DuckDBPyConnection
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gputrail.schemas.store.losses import Loss
from gputrail.sinks.web.prometheus.labels import label

PROCESS_LABELS = "service", "host", "rank", "slot"

# How long a silent process is remembered: any, and a recorder of which more batches may come.
_REMEMBERED_SECONDS = 600
_AWAITED_SECONDS = 7 * 86400

# A gap may close, so it is no counter. A newer recorder may give reasons that are not known here.
_STAGES = {loss.reason: loss.stage for loss in Loss if loss is not Loss.GAP} | {"unknown": ""}

_LEDGER = """
    SELECT
        process,
        arg_max_null([service, host, rank::VARCHAR], (coalesce(sequence, -1), arrived_ns)),
        max(arrived_ns) / 1e9,
        coalesce(max(last_ns) / 1e9, 0),
        coalesce(bool_or(state != 'running'), false),
        coalesce(max(sequence)::HUGEINT + 1, 0),
        coalesce(arg_max(events_before::HUGEINT + event_count, sequence), 0),
        coalesce(sum(coalesce(batch_count, 1)) FILTER (sequence IS NOT NULL), 0),
        coalesce(sum(event_count) FILTER (sequence IS NOT NULL), 0),
        sum(event_count),
        coalesce(sum(folded_count), 0)
    FROM _job_batches WHERE process IS NOT NULL
    GROUP BY process ORDER BY min(first_ns), process"""

# Each heartbeat repeats its process's totals. One of 0 is not known.
_LOST = """
    SELECT process, entry.key, coalesce(max(entry.value), 0)
    FROM (SELECT process, unnest(map_entries(lost)) AS entry FROM _job_batches) GROUP BY ALL
    UNION SELECT process, 'rings_lost', 0 FROM _job_batches WHERE state = 'lost'"""


@dataclass
class Process:
    labels: list[str] = field(default_factory=list)
    # Tells apart live processes with the same labels. Unlike a pid, it is used again.
    slot: int | None = None
    arrived: float = 0
    seen: float = 0  # by its own clock
    ended: bool = False
    sent_batches: int = 0
    sent_events: int = 0
    stored_batches: int = 0
    stored_events: int = 0
    lost: dict[str, int] = field(default_factory=dict)

    def is_live(self, since: float) -> bool:
        """A recorder's batches may come late, or its clock may be slow."""
        has_just_sent = self.sent_batches > 0 and self.arrived >= since
        return not self.ended and (self.seen >= since or has_just_sent)

    @property
    def lag_seconds(self) -> float:
        return max(self.arrived - self.seen, 0)

    @property
    def series(self) -> list[str]:
        return [*self.labels, str(self.slot or 0)]

    @property
    def missing_batches(self) -> int:
        return max(self.sent_batches - self.stored_batches, 0)

    @property
    def missing_events(self) -> int:
        return max(self.sent_events - self.stored_events, 0) if self.missing_batches else 0


@dataclass
class Processes:
    known: dict[str, Process] = field(default_factory=dict)
    events: int = 0
    folded_events: int = 0
    last_arrival: float | None = None
    lost_events: dict[str, int] = field(default_factory=dict)
    incidents: dict[str, int] = field(default_factory=dict)

    def count(self, rows: DuckDBPyConnection, live_since: float, whole: bool) -> None:
        """Add these batches and rejects. If they are the `whole` store's, rise to them instead."""
        ledger, lost = rows.execute(_LEDGER).fetchall(), rows.execute(_LOST).fetchall()
        rejects = rows.execute(
            "SELECT reason, sum(coalesce(message_count, 1)) FROM _rejects GROUP BY reason"
        )
        incidents = Counter(dict(rejects.fetchall()))
        if whole:
            self.known = {row[0]: Process(slot=self._slot_of(row[0])) for row in ledger}

        events = folded_events = 0
        for name, labels, arrived, seen, ended, *numbered, all_events, folded in ledger:
            process = self.known.setdefault(name, Process())
            sent_batches, sent_events, batches, numbered_events = numbered
            if sent_batches >= process.sent_batches:
                labels = [label(value) for value in labels]
                if process.labels and process.labels != labels:
                    process.slot = None
                process.labels = labels
                process.sent_batches, process.sent_events = sent_batches, sent_events
            process.arrived, process.seen = arrived, max(process.seen, seen)
            process.ended |= ended
            process.stored_batches += batches
            process.stored_events += numbered_events
            events += all_events
            folded_events += folded
            self.last_arrival = max(self.last_arrival or 0, arrived)
        self._give_slots(live_since)

        lost_events: Counter[str] = Counter()
        for name, reason, total in lost:
            before = self.known[name].lost.get(reason)
            incidents[reason] += before is None
            lost_events[reason] += max(total - (before or 0), 0)
            self.known[name].lost[reason] = max(total, before or 0)

        merge = max if whole else operator.add
        self.events = merge(self.events, events)
        self.folded_events = merge(self.folded_events, folded_events)
        for totals, found in (self.lost_events, lost_events), (self.incidents, incidents):
            named: Counter[str] = Counter()
            for reason, amount in found.items():
                named[reason if reason in _STAGES else "unknown"] += amount
            for reason, amount in named.items():
                totals[reason] = merge(totals.get(reason, 0), amount)

    def _slot_of(self, name: str) -> int | None:
        return self.known[name].slot if name in self.known else None

    def _give_slots(self, live_since: float) -> None:
        held: defaultdict[tuple[str, ...], set[int]] = defaultdict(set)
        for process in sorted(self.known.values(), key=lambda process: process.slot is None):
            taken, live = held[tuple(process.labels)], process.is_live(live_since)
            if process.slot is None or (live and process.slot in taken):
                process.slot = next(slot for slot in count() if slot not in taken)
            if live:
                taken.add(process.slot)

    def forget(self, now: float) -> None:
        """Drop those of which no more is expected."""

        def is_kept(process: Process) -> bool:
            awaited = process.missing_batches or (process.sent_batches and not process.ended)
            return process.arrived > now - (_AWAITED_SECONDS if awaited else _REMEMBERED_SECONDS)

        self.known = {name: process for name, process in self.known.items() if is_kept(process)}

    def forget_deleted(self, rows: DuckDBPyConnection) -> None:
        query = "SELECT name FROM _deleted WHERE kind = 'process' AND version IS NULL"
        for (name,) in rows.execute(query).fetchall():
            self.known.pop(name, None)

    def families(self, live_since: float) -> Iterator[Metric]:
        known = self.known.values()
        recorders = [process for process in known if process.sent_batches]
        live = GaugeMetricFamily(
            "gputrail_processes", "Recording processes that are alive.", labels=["service"]
        )
        for service, number in Counter(
            process.labels[0] for process in recorders if process.is_live(live_since)
        ).items():
            live.add_metric([service], number)
        yield live

        yield CounterMetricFamily("gputrail_stored_events", "Events stored.", self.events)
        yield CounterMetricFamily(
            "gputrail_folded_events",
            "Those of them that were folded, and are stored in summaries.",
            self.folded_events,
        )
        if self.last_arrival is not None:
            yield GaugeMetricFamily(
                "gputrail_last_arrival_timestamp_seconds",
                "When the newest batch was ingested.",
                self.last_arrival,
            )
        lags = [p.lag_seconds for p in recorders if not p.ended and p.arrived >= live_since]
        if lags:
            yield GaugeMetricFamily(
                "gputrail_ingest_lag_seconds",
                "The age of a running process's newest batch when it was ingested, at worst.",
                max(lags),
            )

        # Each reason is there from the start, or Prometheus would miss its first rise.
        for name, totals, text in [
            ("lost_events", self.lost_events, "Events lost, where their number is known."),
            ("loss_incidents", self.incidents, "Processes that lost events; messages rejected."),
        ]:
            counter = CounterMetricFamily(f"gputrail_{name}", text, labels=["stage", "reason"])
            for reason, stage in _STAGES.items():
                counter.add_metric([stage, reason], totals.get(reason, 0))
            yield counter
        yield GaugeMetricFamily(
            "gputrail_missing_batches",
            "Batches that have not arrived, though later ones have. Late ones lower it.",
            sum(process.missing_batches for process in known),
        )
        yield GaugeMetricFamily(
            "gputrail_missing_events",
            "The events in those batches.",
            sum(process.missing_events for process in known),
        )
