"""A Kafka topic as the worker's source, read as one member of a consumer group.

The group only shares the partitions out. Where to read from is kept in the store, and moves in the
same commit as the data, so a worker that lost a partition cannot commit it.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from kafka import (
    ConsumerRebalanceListener,
    KafkaConsumer,
    OffsetAndMetadata,
    TopicPartition,
    errors,
)

from gputrail.pipeline.broker import Admin, broker_errors, client_options
from gputrail.pipeline.source import Message, Reject
from gputrail.schemas.errors import BrokerError
from gputrail.schemas.losses import Loss
from gputrail.schemas.settings import Settings
from gputrail.sinks.delta import Advance, DeltaStore
from gputrail.sinks.staging import Staging

_POLL_MS = 200
_POLL_MESSAGES = 32
_SESSION_TIMEOUT_MS = 15_000


class _Reassigned(ConsumerRebalanceListener):  # type: ignore[misc]
    """Runs on the client's own thread, so it only raises a flag."""

    def __init__(self, flag: threading.Event) -> None:
        self._flag = flag
        self.ever_joined = False

    def on_partitions_assigned(self, _: object) -> None:
        self.ever_joined = True
        self._flag.set()

    def on_partitions_revoked(self, _: object) -> None:
        self._flag.set()

    on_partitions_lost = on_partitions_revoked


def _offsets(
    ask: Callable[[list[TopicPartition]], dict[TopicPartition, int]],
    partitions: list[TopicPartition],
) -> dict[TopicPartition, int]:
    try:
        return ask(partitions)
    except KeyError:
        # kafka-python's answer when only some have a leader that it knows. For one, it waits.
        return {partition: ask([partition])[partition] for partition in partitions}


class KafkaSource:
    """After a BrokerError, close it and make another."""

    def __init__(
        self, store: DeltaStore, settings: Settings, stopping: threading.Event, *, once: bool
    ) -> None:
        self._store, self._settings, self._stopping = store, settings, stopping
        self._must_seek = threading.Event()
        self._began: dict[TopicPartition, int | None] = {}  # the store's position, for the fence
        self._next: dict[TopicPartition, int] = {}
        self._moved: set[TopicPartition] = set()
        with broker_errors(settings), ExitStack() as clients:
            self._admin = Admin(settings)
            clients.callback(self._admin.close)
            self._topic = self._admin.topic()
            self._consumer = KafkaConsumer(
                **client_options(settings),
                # Workers of different stores must not share the partitions out between them.
                group_id=settings.kafka_group or f"gputrail-{store.id}",
                enable_auto_commit=False,
                auto_offset_reset="earliest",
                isolation_level="read_committed",
                allow_auto_create_topics=False,
                fetch_max_bytes=8 << 20,
                fetch_max_wait_ms=_POLL_MS,
                session_timeout_ms=_SESSION_TIMEOUT_MS,
                metadata_max_age_ms=30_000,
            )
            clients.callback(self._consumer.close, autocommit=False, timeout_ms=2000)
            self._membership = _Reassigned(self._must_seek)
            self._consumer.subscribe([settings.kafka_topic], listener=self._membership)
            ends = self._reconcile()
            self._goal = ends if once else None
            # A member that was killed holds the group up until its session ends.
            self._join_by = (
                time.monotonic() + _SESSION_TIMEOUT_MS / 1000 + 2 * settings.kafka_timeout_seconds
            )
            self._clients = clients.pop_all()

    def read(self, seconds: float) -> Iterator[Message | Reject]:
        deadline = time.monotonic() + seconds
        with broker_errors(self._settings):
            while True:
                self._check_joined()
                if self._must_seek.is_set():
                    if self._moved:
                        return  # commit what was read under the old assignment first
                    self._seek_to_store()
                polled = self._consumer.poll(_POLL_MS, max_records=_POLL_MESSAGES)
                if self._must_seek.is_set() or not polled.keys() <= self._next.keys():
                    self._must_seek.set()  # it was read from the group's position, not the store's
                else:
                    yield from self._take(polled)
                    if self._reached_goal():
                        return
                if self._stopping.is_set() or time.monotonic() >= deadline:
                    return

    def _check_joined(self) -> None:
        if not self._membership.ever_joined and time.monotonic() > self._join_by:
            raise BrokerError(
                f"Kafka at {self._settings.kafka} answers, but no consumer group can be joined. "
                "With fewer than three brokers, lower its offsets.topic.replication.factor."
            )

    def _take(self, polled: dict[TopicPartition, list[Any]]) -> Iterator[Message | Reject]:
        for partition, records in polled.items():
            yield from self._move(partition, records[0].offset, records[-1].offset + 1)
            for record in records:
                yield Message(
                    f"{self._place(partition)} offset {record.offset}", record.value or b""
                )
        if polled:
            return
        # Offsets are sparse: the client also steps over transaction markers and deleted messages.
        for partition in self._next.keys() & self._consumer.assignment():
            with suppress(errors.KafkaTimeoutError, errors.IllegalStateError):
                position = self._consumer.position(partition, timeout_ms=_POLL_MS)
                if position not in (None, self._next[partition]) and not self._must_seek.is_set():
                    yield from self._move(partition, position, position)

    def _move(self, partition: TopicPartition, first: int, end: int) -> Iterator[Reject]:
        expected = self._next[partition]
        if first > expected:
            oldest = min(first, self._consumer.beginning_offsets([partition])[partition])
            if oldest > expected:
                origin = f"{self._place(partition)} offsets {expected} to {oldest - 1}"
                detail = "Kafka deleted them before they were ingested"
                yield Reject(Loss.OFFSETS_EXPIRED, origin, detail, None, oldest - expected)
        self._next[partition] = end
        self._moved.add(partition)

    def advances(self) -> Mapping[str, Advance] | None:
        with broker_errors(self._settings):
            topic, self._topic = self._topic, self._admin.topic()
            if topic != self._topic:
                ends = self._reconcile()
                self._goal = ends if self._goal is not None else None
                return None
        return {self._key(p): Advance(self._began[p], self._next[p]) for p in self._moved}

    def acknowledge(self) -> None:
        moved = {partition: self._next[partition] for partition in self._moved}
        self._began |= moved
        self._moved.clear()
        if moved:
            with suppress(errors.KafkaError):  # only so that lag monitors see our progress
                offsets = {p: OffsetAndMetadata(offset, "", -1) for p, offset in moved.items()}
                self._consumer.commit(offsets, timeout_ms=2000)

    def rewind(self) -> None:
        self._moved.clear()
        self._must_seek.set()

    def caught_up(self) -> bool:
        """It asks the store, since other members of the group may be doing the work."""
        if self._goal is None:
            return False
        self._store.refresh()
        return all(
            (self._store.position(self._key(partition)) or 0) >= end
            for partition, end in self._goal.items()
        )

    def close(self) -> None:
        with suppress(errors.KafkaError):
            self._clients.close()

    def _reached_goal(self) -> bool:
        goal = self._goal
        if goal is None or not self._next:
            return False
        return all(offset >= goal.get(partition, 0) for partition, offset in self._next.items())

    def _reconcile(self) -> dict[TopicPartition, int]:
        """Give each partition a position that it has, and return where they all end now.

        One that is new to the store begins at its oldest message, so that expiry shows from then
        on. So does one that the broker has cut short; the ledger drops what comes again.
        """
        partitions = [TopicPartition(self._settings.kafka_topic, p) for p in self._topic.partitions]
        while True:
            self._store.refresh()
            stored = {p: self._store.position(self._key(p)) for p in partitions}
            oldest = _offsets(self._consumer.beginning_offsets, partitions)
            ends = _offsets(self._consumer.end_offsets, partitions)
            resets = {
                self._key(p): Advance(position, oldest[p])
                for p, position in stored.items()
                if position is None or position > ends[p]
            }
            if self._store.commit(Staging(self._store.folder), resets, lambda: True):
                return ends

    def _seek_to_store(self) -> None:
        self._must_seek.clear()
        self._store.refresh()
        assigned = list(self._consumer.assignment())
        self._began = {p: self._store.position(self._key(p)) for p in assigned}
        self._next = {p: position for p, position in self._began.items() if position is not None}
        if added := [p for p in assigned if p not in self._next]:  # since _reconcile() last ran
            self._next |= _offsets(self._consumer.beginning_offsets, added)
        try:
            for partition, offset in self._next.items():
                self._consumer.seek(partition, offset)
        except (errors.IllegalStateError, ValueError, KeyError):  # it was taken away meanwhile
            self._must_seek.set()

    def _key(self, partition: TopicPartition) -> str:
        return f"kafka/{self._topic.id}/{partition.partition}"

    @staticmethod
    def _place(partition: TopicPartition) -> str:
        return f"topic {partition.topic} partition {partition.partition}"
