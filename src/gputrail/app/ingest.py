"""Ingest: from the spool, or from Kafka, into the store."""

import logging
import threading
from collections.abc import Callable
from contextlib import closing, nullcontext

from gputrail.app.maintain import maintaining
from gputrail.app.reconnect import Tell, keep_connected, telling
from gputrail.pipeline.spool import Spool
from gputrail.pipeline.spool_source import SharedSpoolSource, SpoolSource
from gputrail.pipeline.worker import Ingested, Worker
from gputrail.schemas.errors import BrokerError, StoreError
from gputrail.schemas.locations import S3Path
from gputrail.schemas.settings import Settings
from gputrail.sinks.delta import DeltaStore

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2


def ingest(
    settings: Settings,
    *,
    once: bool,
    stopping: threading.Event | None = None,
    tell: Tell | None = None,
) -> Ingested:
    """Blocks until it has caught up if `once`, and otherwise until `stopping` is set.

    One that keeps running also maintains the store.
    With `tell` it is a server's, and shares the spool.
    """
    store = DeltaStore.open_or_create(settings.store)
    with nullcontext() if once else maintaining(settings):
        return _ingest(store, settings, once, stopping or threading.Event(), tell)


def _ingest(
    store: DeltaStore, settings: Settings, once: bool, stopping: threading.Event, tell: Tell | None
) -> Ingested:
    def work(worker: Worker, trouble: Callable[[], str | None] = lambda: None) -> None:
        if once:
            worker.catch_up(stopping)
        else:
            _keep_up(worker, store, stopping, tell, trouble)

    if settings.kafka is None:
        spool = Spool(settings.spool)
        spool.note_store(settings.store)
        shared = SharedSpoolSource(spool) if tell else None
        worker = Worker(store, shared or SpoolSource(spool), settings.commit_seconds)
        work(worker, lambda: shared.trouble if shared else None)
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
        try:
            return KafkaSource(store, settings, stopping, once=once)
        except StoreError as error:
            if not _may_pass(error, store):
                raise
            raise BrokerError(str(error)) from error  # so that a reconnection is tried again

    if once:
        with closing(connect()) as source:
            consume(source)
    else:
        keep_connected(connect, consume, stopping, telling(tell))
    return ingested


def _may_pass(error: StoreError, store: DeltaStore) -> bool:
    return isinstance(store.folder, S3Path) and error.__cause__ is not None


def _keep_up(
    worker: Worker,
    store: DeltaStore,
    stopping: threading.Event,
    tell: Tell | None,
    trouble: Callable[[], str | None],
) -> None:
    """Rides out an S3 server's outages, unless a server's own loop is there to do so."""
    is_failing = False

    def after_round() -> None:
        nonlocal is_failing
        if is_failing:
            log.info("the store answers again")
        is_failing = False
        if tell:
            tell(trouble())

    while not stopping.is_set():
        try:
            worker.keep_up(stopping, after_round)
        except StoreError as error:
            if tell or not _may_pass(error, store):
                raise
            if not is_failing:
                log.warning("%s Trying again until it answers.", error)
            is_failing = True
            stopping.wait(_RETRY_SECONDS)
