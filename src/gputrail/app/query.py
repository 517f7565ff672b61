"""Opening a store for queries, with what waits in the spool."""

import hashlib
import logging
import os

from gputrail.app.ingest import ingest
from gputrail.app.maintain import compact_briefly
from gputrail.pipeline.spool import LEFT_TO_SHIPPER, Spool
from gputrail.schemas.errors import SpoolError, StoreError
from gputrail.schemas.locations import Location, S3Path
from gputrail.schemas.reports import KernelRules
from gputrail.schemas.settings import Settings, data_folder, load_settings
from gputrail.sinks.delta import store_exists
from gputrail.sinks.store import Store

log = logging.getLogger(__name__)

_Path = str | os.PathLike[str]


def open_store(path: _Path | None = None, *, spool: _Path | None = None) -> Store:
    """Open the store at `path`, a folder or an s3:// URL, by default the one that the commands use.

    Without Kafka, that store takes in what waits in the spool before each query. Any other store
    is left as it is, unless a `spool` is named.
    """
    settings = load_settings(store=path, spool=spool)
    if spool is not None:
        settings = settings.model_copy(update={"kafka": None})
    elif not _same(settings.store, load_settings().store):
        return Store(settings.store, rules=kernel_rules(settings))
    _take_in_spool(settings)
    return Store(settings.store, lambda: _take_in_spool(settings), kernel_rules(settings))


def open_for_command(settings: Settings) -> Store:
    """Ingests first, unless --store points away from the store that this spool has been filling."""
    spool = Spool(settings.spool)
    take_in_own_spool(settings)
    filling = other_store_of_spool(settings)
    if filling is None:
        _take_in_spool(settings)
    elif settings.kafka is None and spool.waiting():
        log.info(
            "the spool feeds the store at %s, so its new events are not shown. To send them here "
            "instead, run `gputrail ingest --once` with the same --store.",
            filling,
        )
    return Store(settings.store, rules=kernel_rules(settings))


def with_own_spool(settings: Settings) -> Settings:
    """For a server that may not empty the usual spool: one in the store's folder, or for it."""
    spool = settings.store / "_spool"
    if isinstance(spool, S3Path):
        spool = data_folder() / "spools" / hashlib.sha256(str(spool).encode()).hexdigest()[:16]
    return settings.model_copy(update={"spool": spool, "kafka": None})


def take_in_own_spool(settings: Settings) -> None:
    """What such a server left there when it was killed."""
    _take_in_spool(with_own_spool(settings))


def other_store_of_spool(settings: Settings) -> Location | None:
    """The store that the spool has been filling, if --store alone points away from it."""
    usual = load_settings(**settings.model_dump(exclude={"store", "spool"}))
    filling = Spool(settings.spool).last_store()
    redirected = _same(settings.spool, usual.spool) and not _same(settings.store, usual.store)
    fills_another = redirected and filling and not _same(filling, settings.store)
    return filling if filling and fills_another and store_exists(filling) else None


def kernel_rules(settings: Settings) -> KernelRules:
    return KernelRules(settings.comm_kernels, settings.compute_kernels)


def _same(left: Location, right: Location) -> bool:
    return left.resolve() == right.resolve()


def _take_in_spool(settings: Settings) -> None:
    if settings.kafka is not None:  # workers fill the store
        return
    spool = Spool(settings.spool)
    try:
        if spool.has_shipper():
            log.warning(LEFT_TO_SHIPPER)
        elif spool.waiting():
            ingest(settings, once=True)
            compact_briefly(settings)
    except (SpoolError, StoreError) as error:
        if not store_exists(settings.store):
            raise
        log.warning("newer events may be missing: %s", error)
