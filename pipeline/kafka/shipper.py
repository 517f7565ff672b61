"""The shipper: from the spool to Kafka, deleting a batch only once the broker has it."""

import logging
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kafka import KafkaProducer, errors

from gputrail.pipeline.kafka.broker import abandon, broker_errors, connect
from gputrail.pipeline.kafka.routing import Routing
from gputrail.pipeline.kafka.topics import Admin
from gputrail.pipeline.spool.files import Spool
from gputrail.schemas import native
from gputrail.schemas.config.settings import Settings

log = logging.getLogger(__name__)

# kafka-python buffers without limit when a broker freezes, so we wait after this much.
MAX_BYTES_IN_FLIGHT = 16 << 20
MAX_BATCHES_IN_FLIGHT = 1000

_CHECK_SECONDS = 0.2


@dataclass
class _InFlight:
    payload: bytes
    replies: list[Any] = field(default_factory=list)  # one for each time that it was sent
    partition: int = 0  # where it went last


class Shipper:
    """After a BrokerError, close it and make another. What was not acknowledged stays spooled."""

    def __init__(self, spool: Spool, settings: Settings) -> None:
        self._spool = spool
        self._settings = settings
        self._routing = Routing(settings.kafka_topic)
        self._answered = threading.Event()
        self.shipped = 0
        with broker_errors(settings):
            with closing(Admin(settings)) as admin:
                admin.topic()
            timeout_ms = int(settings.kafka_timeout_seconds * 1000)
            self._producer = connect(
                KafkaProducer,
                settings,
                acks="all",
                enable_idempotence=False,  # the ledger drops duplicates, on whichever partition
                partitioner=self._routing,
                compression_type="zstd",
                max_block_ms=timeout_ms,
                delivery_timeout_ms=2 * timeout_ms,
                allow_auto_create_topics=False,
            )

    def ship_waiting(self) -> None:
        """Send what is in the spool now. Blocks until it is acknowledged."""
        waiting = self._spool.waiting()[::-1]
        while waiting:
            with self._spool.reader_lock(), broker_errors(self._settings):
                self._ship_some(waiting)

    def _ship_some(self, waiting: list[Path]) -> None:
        sent: dict[Path, _InFlight] = {}
        size = 0
        while waiting and size < MAX_BYTES_IN_FLIGHT and len(sent) < MAX_BATCHES_IN_FLIGHT:
            batch = waiting.pop()
            payload = self._spool.read(batch)
            if payload is None:
                continue
            if len(payload) > native.MAX_MESSAGE_BYTES:
                log.warning("%s is too large to be a batch; it is kept as *.oversized", batch)
                with suppress(OSError):
                    batch.rename(batch.with_suffix(".oversized"))
                continue
            sent[batch] = _InFlight(payload)
            self._send(batch, sent[batch])
            size += len(payload)
        self._wait_for(sent)

    def _send(self, batch: Path, flight: _InFlight) -> None:
        process = batch.parent.name.encode()  # as the key, it keeps a process on one partition
        reply = self._producer.send(self._settings.kafka_topic, flight.payload, key=process)
        reply.add_both(lambda _: self._answered.set())
        flight.replies.append(reply)
        flight.partition = self._routing.last_choice

    def _wait_for(self, sent: dict[Path, _InFlight]) -> None:
        """Waits until all are acknowledged, and resends those whose partition takes no writes."""
        timeout_s = self._settings.kafka_timeout_seconds
        progress_at = time.monotonic()
        has_avoided = False
        while sent:
            self._answered.wait(_CHECK_SECONDS)
            self._answered.clear()
            if self._remove_acknowledged(sent):
                progress_at, has_avoided = time.monotonic(), False
            for flight in sent.values():
                if all(reply.failed() for reply in flight.replies):
                    raise flight.replies[-1].exception
            quiet_s = time.monotonic() - progress_at
            if quiet_s > 2 * timeout_s:
                raise errors.KafkaTimeoutError()
            if quiet_s > timeout_s and not has_avoided:
                has_avoided = True
                for flight in sent.values():
                    self._routing.avoid(flight.partition)
            if usable := self._routing.usable():
                for batch, flight in sent.items():
                    if flight.partition not in usable:
                        self._send(batch, flight)

    def _remove_acknowledged(self, sent: dict[Path, _InFlight]) -> bool:
        done = [b for b, flight in sent.items() if any(r.succeeded() for r in flight.replies)]
        self._spool.remove(done)
        self.shipped += len(done)
        for batch in done:
            del sent[batch]
        return bool(done)

    def close(self) -> None:
        """Closes the producer. If another thread is in `ship_waiting`, that call raises."""
        abandon(self._producer)
