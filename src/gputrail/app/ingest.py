"""Ingest: from the spool, or from Kafka, into the store."""

import threading
from contextlib import closing

from gputrail.app.reconnect import Tell, keep_connected
from gputrail.pipeline.spool import Spool
from gputrail.pipeline.spool_source import SpoolSource
from gputrail.pipeline.worker import Ingested, Worker
from gputrail.schemas.settings import Settings
from gputrail.sinks.delta import DeltaStore


def ingest(
    settings: Settings,
    *,
    once: bool,
    stopping: threading.Event | None = None,
    tell: Tell | None = None,
) -> Ingested:
    """Blocks until it has caught up if `once`, and otherwise until `stopping` is set."""
    stopping = stopping or threading.Event()
    store = DeltaStore.open_or_create(settings.store)

    def work(worker: Worker) -> None:
        if once:
            worker.catch_up(stopping)
        else:
            worker.keep_up(stopping, lambda: tell and tell(None))

    if settings.kafka is None:
        spool = Spool(settings.spool)
        spool.note_store(settings.store)
        worker = Worker(store, SpoolSource(spool), settings.commit_seconds)
        work(worker)
        return worker.ingested

    from gputrail.pipeline.kafka_source import KafkaSource  # queries need not wait for this import

    ingested = Ingested()

    def consume(source: KafkaSource) -> None:
        nonlocal ingested
        worker = Worker(store, source, settings.commit_seconds)
        try:
            work(worker)
        finally:
            ingested += worker.ingested

    def connect() -> KafkaSource:
        return KafkaSource(store, settings, stopping, once=once)

    if once:
        with closing(connect()) as source:
            consume(source)
    else:
        keep_connected(connect, consume, stopping, tell)
    return ingested
