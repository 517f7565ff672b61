"""All that has been counted: brought up to date from new commits, and kept across restarts.

Totals that were read afresh from the store would fall with retention. Prometheus takes any fall for
a restart from zero, and would then show all that is left as one burst of work.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
from prometheus_client.core import Metric
from pydantic import TypeAdapter, ValidationError

from gputrail.schemas.config.settings import Settings
from gputrail.schemas.errors import StoreError
from gputrail.schemas.store.tables import RowKind
from gputrail.sinks.query import database
from gputrail.sinks.storage.backends import backend_of, open_file
from gputrail.sinks.storage.delta import DeltaStore
from gputrail.sinks.web.prometheus.arrivals import Arrivals, arrivals_since
from gputrail.sinks.web.prometheus.busy import Busy
from gputrail.sinks.web.prometheus.nodes import Nodes
from gputrail.sinks.web.prometheus.processes import Processes
from gputrail.sinks.web.prometheus.readings import Readings

log = logging.getLogger(__name__)

# Delta's clean-up leaves alone what begins with an underscore.
SAVED_AS = "_metrics.json"

# Of the spans that were stored before counting began, only the newest files are read.
_BACKLOG_SPANS = 1_000_000
_BACKLOG_FILES = 100

_UNREADABLE = duckdb.Error, pa.ArrowException, OSError, ValueError


@dataclass
class _Counted:
    format: Literal[2] = 2
    version: int | None = None  # the store's
    nodes: Nodes = field(default_factory=Nodes)
    processes: Processes = field(default_factory=Processes)
    busy: Busy = field(default_factory=Busy)
    readings: Readings = field(default_factory=Readings)


_JSON = TypeAdapter(_Counted)


class Tally:
    """For one thread at a time."""

    def __init__(self, settings: Settings) -> None:
        self._folder, self._backend = settings.store, backend_of(settings.store)
        self._names = settings.http_metric_names
        # A heartbeat comes every 5 s, and then waits for a commit.
        self._live_seconds = 55 + settings.commit_seconds
        self._rows = database.connect({})  # the views, over just the files that are being counted
        self._whole = False  # whether the next count has to read all the rollups and the ledger
        self._warned = False
        try:
            self._counted = _JSON.validate_json(self._backend.recall(SAVED_AS))
        except FileNotFoundError:
            self._counted = _Counted()
        except (OSError, ValidationError):
            log.warning("%s is unreadable, so /metrics counts anew", self._folder / SAVED_AS)
            self._counted = _Counted()
        self._counted.nodes.keep_at_most(self._names)

    def catch_up(self, now: float) -> bool:
        """Count what has been committed since, and say whether there was anything."""
        version = self._counted.version
        if version is not None and not self._whole:
            # A file may be gone by now, and its rows in another.
            with suppress(*_UNREADABLE):
                if arrivals := arrivals_since(self._backend, version):
                    if arrivals.version != version:
                        self._count(arrivals, now, whole=False)
                    return arrivals.version != version
        self._whole = True
        try:
            store = DeltaStore(self._folder)
            files = {kind: store.files(kind) for kind in RowKind}
            files |= {kind: _newest(files[kind]) for kind in (RowKind.SPANS, RowKind.FOLDED)}
            self._count(Arrivals(store.version, files), now, whole=True)
        except _UNREADABLE as error:
            why = database.message_of(error).splitlines()[0]
            raise StoreError(
                f"cannot read the store at {self._folder} ({why}). Restore that file from a "
                "backup, or see `gputrail verify`."
            ) from error
        self._whole = False
        return True

    def _count(self, arrivals: Arrivals, now: float, whole: bool) -> None:
        counted, rows, live_since = self._counted, self._rows, now - self._live_seconds
        database.point_at(rows, arrivals.files)
        counted.processes.count(rows, live_since, whole)
        if arrivals.files[RowKind.ROLLUPS]:
            counted.nodes.count(rows, self._names, now, whole)
        if whole:
            counted.readings = Readings()
        if arrivals.files[RowKind.SPANS] or arrivals.files[RowKind.FOLDED]:
            counted.readings.count(rows)
            if not whole or counted.version is None:  # or some would be counted again
                counted.busy.count(rows, counted.processes.known, now)
        if not whole:
            counted.processes.forget_deleted(rows)
        counted.processes.forget(now)
        counted.readings.forget(counted.processes.known)
        counted.busy.forget(counted.processes.known, now, live_since)
        counted.version = arrivals.version
        self._save()

    def _save(self) -> None:
        try:
            self._backend.write(SAVED_AS, _JSON.dump_json(self._counted), durable=True)
        except OSError as error:
            if not self._warned:
                log.warning("cannot save the counters (%s), so a restart may lower them", error)
            self._warned = True

    def node_families(self) -> Iterator[Metric]:
        """These change only when catch_up() says so."""
        return self._counted.nodes.families()

    def process_families(self, now: float) -> Iterator[Metric]:
        counted, live_since = self._counted, now - self._live_seconds
        yield from counted.busy.families()
        yield from counted.readings.families(counted.processes.known, live_since)
        yield from counted.processes.families(live_since)


def _newest(files: list[str]) -> list[str]:
    chosen: list[str] = []
    spans = 0
    for file in reversed(files[-_BACKLOG_FILES:]):
        with open_file(file) as source:
            # A span takes a few bytes. The footer of a larger file is not worth reading.
            if source.size() > 100 * _BACKLOG_SPANS:
                break
            spans += pq.read_metadata(source).num_rows
        if spans > _BACKLOG_SPANS:
            break
        chosen.insert(0, file)
    return chosen
