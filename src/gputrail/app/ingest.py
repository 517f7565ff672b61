"""Ingest: from the spool, or from Kafka, into the store."""

import threading
from contextlib import closing

from gputrail.app.reconnect import keep_connected
from gputrail.pipeline.spool import Spool
from gputrail.pipeline.spool_source import SpoolSource
from gputrail.pipeline.worker import Ingested, Worker
from gputrail.schemas.settings import Settings
from gputrail.sinks.delta import DeltaStore


def ingest(settings: Settings, *, once: bool, stopping: threading.Event | None = None) -> Ingested:
    """Blocks until it has caught up if `once`, and otherwise until `stopping` is set."""
    stopping = stopping or threading.Event()
    store = DeltaStore.open_or_create(settings.store)
    work = Worker.catch_up if once else Worker.keep_up
    if settings.kafka is None:
        spool = Spool(settings.spool)
        spool.note_store(settings.store)
        worker = Worker(store, SpoolSource(spool), settings.commit_seconds)
        work(worker, stopping)
        return worker.ingested

    from gputrail.pipeline.kafka_source import KafkaSource  # queries need not wait for this import

    ingested = Ingested()

    def consume(source: KafkaSource) -> None:
        nonlocal ingested
        worker = Worker(store, source, settings.commit_seconds)
        try:
            work(worker, stopping)
        finally:
            ingested += worker.ingested

    def connect() -> KafkaSource:
        return KafkaSource(store, settings, stopping, once=once)

    if once:
        with closing(connect()) as source:
            consume(source)
    else:
        keep_connected(connect, consume, stopping)
    return ingested
