"""Import: trace files straight into the store, each in a commit of its own."""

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
from gputrail.schemas.errors import NotATrace, TraceFileError
from gputrail.schemas.settings import Settings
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
    worker = Worker(DeltaStore.open_or_create(settings.store), source, settings.commit_seconds)
    failures = 0
    for path in paths:
        in_folder = os.path.isdir(path)
        traces = 0
        for file in _files_in(path) if in_folder else [path]:
            name, worker.ingested = _shown(file), Ingested()
            job = Job(
                file, service, version, settings.store, worker.ledger.knows, partial(progress, name)
            )
            source.job = job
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
    return "it is in the store already" if done.duplicates or job.was_known else "it has no events"
