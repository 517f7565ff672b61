"""Opening a store for queries, with what waits in the spool."""

import logging
import os

from gputrail.app.ingest import ingest
from gputrail.pipeline.spool import Spool
from gputrail.schemas.errors import SpoolError, StoreError
from gputrail.schemas.settings import Settings, load_settings
from gputrail.sinks.delta import store_exists
from gputrail.sinks.store import Store

log = logging.getLogger(__name__)

_Path = str | os.PathLike[str]


def open_store(path: _Path | None = None, *, spool: _Path | None = None) -> Store:
    """Open the store at `path`, by default the one that the commands use.

    Without Kafka, that default store first takes in what waits in the spool. Any other store is
    left as it is, unless a `spool` is named.
    """
    settings = load_settings(store=path, spool=spool)
    if spool is not None:
        return open_up_to_date(settings.model_copy(update={"kafka": None}))
    if settings.store.resolve() == load_settings().store.resolve():
        return open_up_to_date(settings)
    return Store(settings.store)


def open_up_to_date(settings: Settings) -> Store:
    """With Kafka, workers fill the store. Without it, the spool is ingested first."""
    if settings.kafka is None:
        try:
            if Spool(settings.spool).waiting():
                ingest(settings, once=True)
        except (SpoolError, StoreError) as error:
            if not store_exists(settings.store):
                raise
            store = Store(settings.store)
            log.warning("newer events may be missing: %s", error)
            return store
    return Store(settings.store)
