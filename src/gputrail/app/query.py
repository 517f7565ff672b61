"""Opening a store for queries, with what waits in the spool."""

import logging
import os
from functools import partial

from gputrail.app.ingest import share_of_a_query, take_in
from gputrail.app.maintain import maintain_briefly
from gputrail.pipeline.maintenance.maintainer import COMPACTING
from gputrail.pipeline.spool.share import SpoolShare
from gputrail.schemas.config.settings import Settings, load_settings
from gputrail.schemas.errors import SpoolError, StoreError
from gputrail.schemas.models.reports import KernelRules
from gputrail.sinks.query.store import Store
from gputrail.sinks.storage.delta import store_exists

log = logging.getLogger(__name__)

_Path = str | os.PathLike[str]


def open_store(path: _Path | None = None, *, spool: _Path | None = None) -> Store:
    """Open the store at `path`, a folder or an s3:// URL, by default the one that the commands use.

    Without Kafka, it takes in what was recorded for it before each query. If a `spool` is named,
    that includes the recordings there that name no store.
    """
    settings = load_settings(store=path, spool=spool)
    if spool is not None:
        settings = settings.model_copy(update={"kafka": None})
    take_in_spool = partial(
        _take_in_spool, SpoolShare(settings, takes_defaults=spool is not None), settings
    )
    take_in_spool()
    return Store(settings.store, take_in_spool, kernel_rules(settings))


def open_for_command(settings: Settings) -> Store:
    """Take in what was recorded for the store, and open it."""
    _take_in_spool(share_of_a_query(settings), settings)
    return Store(settings.store, rules=kernel_rules(settings))


def kernel_rules(settings: Settings) -> KernelRules:
    return KernelRules(settings.comm_kernels, settings.compute_kernels)


def _take_in_spool(spool: SpoolShare, settings: Settings) -> None:
    if settings.kafka is not None:  # workers fill the store
        return
    try:
        if take_in(spool, settings):
            maintain_briefly(settings, COMPACTING)
    except (SpoolError, StoreError) as error:
        if not store_exists(settings.store):
            raise
        log.warning("newer events may be missing: %s", error)
