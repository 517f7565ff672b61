"""Takes trace files and messages straight into the store, past the spool and Kafka."""

import json
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow.compute as pc

from gputrail.pipeline.one_round import OneRound
from gputrail.pipeline.source import Message
from gputrail.pipeline.stages.ledger import MAX_DIGESTS
from gputrail.pipeline.worker import Ingested, Worker
from gputrail.producers.importers.job import Job
from gputrail.producers.importers.reading import read_messages
from gputrail.producers.importers.versions import Imported
from gputrail.schemas.config.settings import Settings
from gputrail.schemas.store import attributes
from gputrail.schemas.store.tables import RowKind
from gputrail.sinks.storage.delta import DeltaStore


class _Stored:
    """The store's imported files and its processes. Each of the ledger's files is read once."""

    def __init__(self, store: DeltaStore) -> None:
        self._store = store
        self._read: set[str] = set()
        self._imported: dict[Imported, None] = {}
        self._processes: set[str] = set()
        self._digests_read: set[str] = set()
        self._digests: set[bytes] = set()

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

    def message_digests(self) -> set[bytes]:
        """The latest ones. A batch's digest in the ledger begins with that of its message."""
        self._store.refresh()
        room = MAX_DIGESTS
        for file in reversed(self._store.files(RowKind.BATCHES)):
            if file not in self._digests_read and room > 0:
                rows = self._store.read(file, ["digest", "digests"])
                for digests in (rows["digest"].drop_null(), pc.list_flatten(rows["digests"])):
                    self._digests.update(bytes.fromhex(each[:32]) for each in digests.to_pylist())
                    room -= len(digests)
            self._digests_read.add(file)
        return self._digests

    def has_process(self, process: str) -> bool:
        return process in self._processes


class Importer:
    """Each call that takes something in is one commit."""

    def __init__(self, settings: Settings) -> None:
        folder = settings.store  # for temporary files
        self._folder = folder if isinstance(folder, Path) else Path(tempfile.gettempdir())
        self._source = OneRound()
        store = DeltaStore.open_or_create(settings.store)
        self._worker = Worker(store, self._source, settings.commit_seconds, is_import=True)
        self._stored = _Stored(store)

    def job(
        self,
        file: Path,
        service: str | None,
        version: str | None,
        beside: list[Path],
        progress: Callable[[float], None],
    ) -> Job:
        stored = self._stored
        stored.refresh()
        return Job(
            file,
            service,
            version,
            self._folder,
            stored.files,
            stored.has_process,
            beside,
            progress,
            earlier_messages=stored.message_digests,
        )

    def take_file(self, job: Job) -> Ingested:
        def messages() -> Iterator[Message]:
            job.notes.clear()
            return (Message(str(job.path), payload) for payload in read_messages(job))

        return self._take(messages)

    def take_messages(self, origin: str, payloads: list[bytes]) -> Ingested:
        return self._take(lambda: (Message(origin, payload) for payload in payloads))

    def _take(self, messages: Callable[[], Iterator[Message]]) -> Ingested:
        self._source.messages, self._worker.ingested = messages, Ingested()
        self._worker.catch_up(threading.Event())
        return self._worker.ingested
