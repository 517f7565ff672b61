"""The shipper: from the spool to Kafka, deleting a batch only once the broker has it."""

import logging
import threading
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from kafka import KafkaProducer, errors

from gputrail import _native
from gputrail.pipeline.broker import Admin, abandon, broker_errors, client_options
from gputrail.pipeline.spool import Spool
from gputrail.schemas.settings import Settings

log = logging.getLogger(__name__)

# kafka-python buffers without limit when a broker freezes, so we wait after this much.
MAX_BYTES_IN_FLIGHT = 16 << 20
MAX_BATCHES_IN_FLIGHT = 1000


class Shipper:
    """After a BrokerError, close it and make another. What was not acknowledged stays spooled."""

    def __init__(self, spool: Spool, settings: Settings) -> None:
        self._spool = spool
        self._settings = settings
        self.shipped = 0
        with broker_errors(settings):
            with closing(Admin(settings)) as admin:
                admin.topic()
            timeout_ms = int(settings.kafka_timeout_seconds * 1000)
            self._producer = KafkaProducer(
                **client_options(settings),
                acks="all",
                compression_type="zstd",
                max_block_ms=timeout_ms,
                delivery_timeout_ms=2 * timeout_ms,
                allow_auto_create_topics=False,
            )

    def ship_waiting(self, stopping: threading.Event | None = None) -> None:
        """Send what is in the spool now. Blocks until it is acknowledged."""
        waiting = self._spool.waiting()[::-1]
        while waiting and not (stopping and stopping.is_set()):
            with self._spool.turn(), broker_errors(self._settings):
                self._ship_some(waiting)

    def _ship_some(self, waiting: list[Path]) -> None:
        sent: dict[Path, Any] = {}
        size = 0
        while waiting and size < MAX_BYTES_IN_FLIGHT and len(sent) < MAX_BATCHES_IN_FLIGHT:
            batch = waiting.pop()
            payload = self._spool.read(batch)
            if payload is None:
                continue
            if len(payload) > _native.MAX_MESSAGE_BYTES:
                log.warning("%s is too large to be a batch; it is kept as *.oversized", batch)
                with suppress(OSError):
                    batch.rename(batch.with_suffix(".oversized"))
                continue
            process = batch.parent.name.encode()  # as the key, it keeps a process on one partition
            sent[batch] = self._producer.send(self._settings.kafka_topic, payload, key=process)
            size += len(payload)

        with suppress(errors.KafkaTimeoutError):
            self._producer.flush(2 * self._settings.kafka_timeout_seconds)
        acknowledged = [batch for batch, reply in sent.items() if reply.succeeded()]
        self._spool.remove(acknowledged)
        self.shipped += len(acknowledged)
        for reply in sent.values():
            if not reply.succeeded():
                raise reply.exception or errors.KafkaTimeoutError()

    def close(self) -> None:
        abandon(self._producer)
