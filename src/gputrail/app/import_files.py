"""Import: trace files straight into the store, each in a commit of its own."""

import json
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from gputrail.pipeline.source import Message
from gputrail.pipeline.worker import Ingested, Worker
from gputrail.producers.importers.job import Job
from gputrail.producers.importers.reading import read_messages
from gputrail.producers.importers.versions import Imported
from gputrail.schemas import attributes
from gputrail.schemas.errors import NotATrace, TraceFileError
from gputrail.schemas.settings import Settings
from gputrail.schemas.tables import RowKind
from gputrail.sinks.delta import Advance, DeltaStore

log = logging.getLogger(__name__)


class _FileSource:
    """A whole file is one round, so it is stored whole or not at all."""

    def __init__(self) -> None:
        self.job: Job | None = None

    def read(self, seconds: float) -> Iterator[Message]:
        assert self.job is not None
        self.job.notes.clear()
        origin = str(self.job.path)
        return (Message(origin, payload) for payload in read_messages(self.job))

    def advances(self) -> Mapping[str, Advance]:
        return {}

    def acknowledge(self) -> None:
        self.job = None

    def rewind(self) -> None:
        pass

    def caught_up(self) -> bool:
        return self.job is None


class _Stored:
    """The store's imported files and its processes. Each of the ledger's files is read once."""

    def __init__(self, store: DeltaStore) -> None:
        self._store = store
        self._read: set[str] = set()
        self._imported: dict[Imported, None] = {}
        self._processes: set[str] = set()

    def refresh(self) -> None:
        self._store.refresh()
        keys = [attributes.SERVICE, attributes.VERSION, attributes.FILE]
        keys += [attributes.FILE_FOLDER, attributes.FILE_CONTENT]
        for file in self._store.files(RowKind.BATCHES):
            if file in self._read:
                continue
            self._read.add(file)
            batches = self._store.read(file, ["process", "resource"])
            self._processes.update(batches["process"].unique().to_pylist())
            for found in map(json.loads, batches["resource"].drop_null().unique().to_pylist()):
                if attributes.FILE_CONTENT in found:
                    service, version, name, folder, content = (str(found.get(key)) for key in keys)
                    rank = found.get(attributes.RANK)
                    rank = rank if isinstance(rank, int) else None
                    self._imported[Imported(service, version, rank, name, folder, content)] = None

    def files(self) -> list[Imported]:
        self.refresh()  # reading the file may have taken minutes
        return list(self._imported)

    def has_process(self, process: str) -> bool:
        return process in self._processes


def _shown(path: Path) -> str:
    text = str(path)
    return text if text.isprintable() else ascii(text)


def _files_in(folder: Path) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files = {Path(parent, name) for name in names if not name.startswith(".")}
        # A report beside its own export would be the same events again.
        exported = {file.with_suffix(".nsys-rep") for file in files if file.suffix == ".sqlite"}
        found += [file for file in files - exported if file.is_file()]
    return sorted(found)


def import_files(
    settings: Settings,
    paths: list[Path],
    service: str | None,
    version: str | None,
    progress: Callable[[str, float], None],
) -> int:
    """Say what became of each file, and return how many could not be imported."""
    source = _FileSource()
    store = DeltaStore.open_or_create(settings.store)
    worker = Worker(store, source, settings.commit_seconds)
    stored = _Stored(store)
    listed = {path: _files_in(path) if os.path.isdir(path) else [path] for path in paths}
    beside = [file for files in listed.values() for file in files]
    failures = 0
    for path in paths:
        in_folder = listed[path] != [path]
        traces = 0
        for file in listed[path]:
            name, worker.ingested = _shown(file), Ingested()
            stored.refresh()
            show = partial(progress, name)
            source.job = job = Job(
                file,
                service,
                version,
                settings.store,
                stored.files,
                stored.has_process,
                beside,
                show,
            )
            try:
                worker.catch_up(threading.Event())
            except TraceFileError as error:
                skipped = in_folder and isinstance(error, NotATrace)
                log.log(
                    logging.INFO if skipped else logging.ERROR,
                    "%s: %s: %s",
                    name,
                    "skipped" if skipped else "not imported",
                    error,
                )
                failures, traces = failures + (not skipped), traces + (not skipped)
                continue
            traces += 1
            for note in job.notes:
                log.warning("%s: %s", name, note)
            log.info("%s: %s", name, _outcome(job, worker.ingested))
        if traces == 0:
            log.error("%s: this folder holds no trace file", _shown(path))
            failures += 1
    return failures


def _outcome(job: Job, done: Ingested) -> str:
    if done.events:
        return f"imported {done.events:,} event{'s' * (done.events > 1)}{job.stored_as}"
    if done.duplicates or job.was_known:
        return f"it is in the store already{job.stored_as}"
    return "it has no events"
