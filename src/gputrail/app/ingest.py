"""Ingest: from the spool, or from Kafka, into the store."""

import logging
import threading
from contextlib import closing, nullcontext
from functools import partial

from gputrail.app.maintain import maintaining
from gputrail.app.reconnect import Tell, keep_connected, keep_trying, warn_of_outage
from gputrail.pipeline.spool import Spool
from gputrail.pipeline.spool_source import SharedSpoolSource, SpoolSource
from gputrail.pipeline.worker import Ingested, Worker
from gputrail.schemas.errors import StoreError
from gputrail.schemas.locations import S3Path
from gputrail.schemas.settings import Settings
from gputrail.sinks.delta import DeltaStore

log = logging.getLogger(__name__)


def ingest(
    settings: Settings,
    *,
    once: bool,
    stopping: threading.Event | None = None,
    tell: Tell | None = None,
) -> Ingested:
    """Blocks until it has caught up if `once`, and otherwise until `stopping` is set.

    One that keeps running also maintains the store, and rides out outages.
    A server gives `tell`. Its worker shares the spool, and leaves the store's errors to the server.
    """
    store = DeltaStore.open_or_create(settings.store)
    fill = _from_spool if settings.kafka is None else _from_kafka
    with nullcontext() if once else maintaining(settings):
        return fill(store, settings, once, stopping or threading.Event(), tell)


def _from_spool(
    store: DeltaStore, settings: Settings, once: bool, stopping: threading.Event, tell: Tell | None
) -> Ingested:
    spool = Spool(settings.spool)
    spool.note_store(settings.store)
    shared = SharedSpoolSource(spool) if tell else None
    worker = Worker(store, shared or SpoolSource(spool), settings.commit_seconds)
    if once:
        worker.catch_up(stopping)
    elif tell and shared:
        worker.keep_up(stopping, lambda: tell(shared.trouble))
    else:
        _keep_up_through_s3_outages(worker, store, stopping)
    return worker.ingested


def _from_kafka(
    store: DeltaStore, settings: Settings, once: bool, stopping: threading.Event, tell: Tell | None
) -> Ingested:
    from gputrail.pipeline.kafka_source import KafkaSource  # queries need not wait for this import

    connect = partial(KafkaSource, store, settings, stopping, once=once)
    ingested = Ingested()

    def consume(source: KafkaSource) -> None:
        nonlocal ingested
        worker = Worker(store, source, settings.commit_seconds)
        try:
            if once:
                worker.catch_up(stopping)
            elif tell:
                worker.keep_up(stopping, lambda: tell(None))
            else:
                _keep_up_through_s3_outages(worker, store, stopping)
        finally:
            ingested += worker.ingested

    if once:
        with closing(connect()) as source:
            consume(source)
    elif tell:
        keep_connected(connect, consume, stopping, tell)
    else:  # connecting reads the store too
        keep_connected(connect, consume, stopping, may_pass=partial(_is_s3_outage, store))
    return ingested


def _is_s3_outage(store: DeltaStore, error: Exception) -> bool:
    """An error with no cause is our own refusal, as of a newer format, which no wait will end."""
    is_on_s3 = isinstance(store.folder, S3Path)
    return is_on_s3 and isinstance(error, StoreError) and error.__cause__ is not None


def _keep_up_through_s3_outages(
    worker: Worker, store: DeltaStore, stopping: threading.Event
) -> None:
    """The source stays open meanwhile, so that a short one does not end a Kafka membership."""
    is_failing = False

    def on_trouble(error: Exception) -> None:
        nonlocal is_failing
        if not is_failing:
            warn_of_outage(error)
        is_failing = True

    def after_round() -> None:
        nonlocal is_failing
        if is_failing:
            log.info("the store answers again")
        is_failing = False

    keep_up = partial(worker.keep_up, stopping, after_round)
    keep_trying(keep_up, stopping, on_trouble, may_pass=partial(_is_s3_outage, store))
