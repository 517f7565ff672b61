"""The spool as its readers see it. native/recorder/drain/spool.h describes its files."""

import fcntl
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gputrail.pipeline.spool import destinations
from gputrail.pipeline.spool.destinations import Destination
from gputrail.schemas import native
from gputrail.schemas.errors import SpoolError
from gputrail.schemas.store.private_files import (
    make_private_folder,
    private_opener,
    write_private_file,
)

log = logging.getLogger(__name__)

_PROCESS = re.compile(r"[0-9a-f]{32}")
_LEFT_OVERS = {destinations.FILE, "wanted"}
_POLL_SECONDS = 0.02
_ANSWER_SECONDS = 3


@dataclass(frozen=True)
class Backlog:
    batches: int = 0
    size_bytes: int = 0
    oldest_seconds: float = 0


class Spool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._reported: set[str] = set()

    def recover(self) -> None:
        """Publish what dead processes left in their rings."""
        for failure in native.recover(os.fsencode(self.folder)):
            self._log_once(f"cannot recover a dead process yet: {failure}")

    def report_stopped_processes(self) -> None:
        """Publish a report for each process that has stayed stopped. recover() does so too."""
        native.report_stopped_processes(os.fsencode(self.folder))

    def note_of_last_stall(self) -> bytes | None:
        """This changes whenever a process has published a report of what may be a hang."""
        with suppress(OSError):
            return (self.folder / "stalled").read_bytes()
        return None

    def _log_once(self, text: str, level: int = logging.WARNING) -> None:
        if text not in self._reported:
            self._reported.add(text)
            log.log(level, "%s", text)

    def waiting(self) -> list[Path]:
        """Recovers dead processes, and lists the published batches, each process's in order."""
        self.check_format()
        self.recover()
        batches = [batch for folder in self.batch_folders() for batch in self.batches_of(folder)]
        return sorted(batches, key=lambda batch: batch.name)

    def ask_for_held_totals(self) -> None:
        """A recorder under pressure sends its totals seldom. This has each send them now."""
        asked = []
        for folder in self.batch_folders():
            if (folder / "holding").exists():
                with suppress(OSError):
                    write_private_file(folder / "wanted", b"")
                    asked.append(folder)
        deadline = time.monotonic() + _ANSWER_SECONDS
        while asked and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            self.recover()
            asked = [f for f in asked if (f / "wanted").exists() and (f / "holding").exists()]
        if asked:
            self._log_once(
                f"{len(asked):,} process(es) hold totals back, as the spool is filling, and did "
                "not answer; they may be suspended. Up to an hour of their totals is missing."
            )

    def backlog(self) -> Backlog:
        files = []
        with suppress(SpoolError):
            for folder in self.batch_folders():
                for batch in self.batches_of(folder):
                    with suppress(OSError):
                        files.append(batch.stat())
        now = time.time()
        size = sum(max(file.st_size, file.st_blocks * 512) for file in files)
        return Backlog(len(files), size, max([0, *(now - file.st_mtime for file in files)]))

    def process_folders(self) -> list[Path]:
        with self.errors(), suppress(FileNotFoundError):
            return [folder for folder in self.folder.iterdir() if _PROCESS.fullmatch(folder.name)]
        return []

    def batch_folders(self) -> Iterator[Path]:
        """The folders whose batches are this reader's."""
        yield from self.process_folders()

    def prepare(self) -> None:
        """Creates the spool and its `format` file, as a recorder does before it writes."""
        with self.errors():
            make_private_folder(self.folder)
            self.check_format()
            marker = self.folder / "format"
            with suppress(FileExistsError), open(marker, "x", opener=private_opener) as file:
                file.write(f"{native.SPOOL_FORMAT}\n")

    def batches_of(self, folder: Path) -> list[Path]:
        try:
            names = os.listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            self._log_once(f"skipping what cannot be read in the spool: {error}")
            return []
        if _LEFT_OVERS.issuperset(names):
            _remove_if_done(folder)
        return [folder / name for name in names if name.endswith(".otlp") and name[0] != "."]

    def read(self, batch: Path) -> bytes | None:
        """Returns a batch's bytes, or None if another reader took it or it cannot be read."""
        try:
            return batch.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            self._log_once(f"skipping what cannot be read in the spool: {error}")
            return None

    def remove(self, batches: list[Path]) -> None:
        with self.errors():
            for batch in batches:
                batch.unlink(missing_ok=True)
        for folder in {batch.parent for batch in batches}:
            _remove_if_done(folder)

    @contextmanager
    def reader_lock(self, timeout_seconds: float = 10) -> Iterator[None]:
        """Waits while another reader works, so that the two do not do the same work.

        One that takes too long may be suspended. We then go on, as the ledger drops duplicates.
        """
        self.prepare()
        deadline = time.monotonic() + timeout_seconds
        with ExitStack() as held:
            while held.enter_context(self.try_lock("reader.lock")) is None:
                held.close()
                if time.monotonic() > deadline:
                    self._log_once(
                        "another gputrail command is busy with the spool, or is suspended; "
                        "this one goes on without waiting for it",
                        logging.INFO,
                    )
                    break
                time.sleep(_POLL_SECONDS)
            yield

    def try_lock(self, name: str) -> AbstractContextManager[int | None]:
        """Yields the descriptor that holds the lock, or None if another process has it."""
        return self._lock(name, fcntl.LOCK_EX | fcntl.LOCK_NB)

    @contextmanager
    def _lock(self, name: str, mode: int) -> Iterator[int | None]:
        with self.errors():
            descriptor = os.open(self.folder / name, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            held = None
            with self.errors(), suppress(BlockingIOError):
                fcntl.flock(descriptor, mode)
                held = descriptor
            yield held
        finally:
            os.close(descriptor)

    @contextmanager
    def serving(self, destination: Destination) -> Iterator[None]:
        """Shows other processes, while the block runs, that this destination has a reader."""
        with self.errors():
            make_private_folder(self.folder)
        with self._lock(f"serving-{destination.digest}.lock", fcntl.LOCK_SH):
            yield

    def is_served(self, destination: Destination) -> bool:
        name = f"serving-{destination.digest}.lock"
        if not (self.folder / name).exists():
            return False
        # The first lock keeps us from taking another asker for a reader.
        with self._lock("probe.lock", fcntl.LOCK_EX), self.try_lock(name) as lock:
            return lock is None

    def claimant(self) -> Destination | None:
        """Returns where recordings go that name nothing. A store's claim ends with its reader."""
        claim = Destination.read(self.folder)
        return claim if claim and (claim.is_kafka or self.is_served(claim)) else None

    def warn_recorders(self, trouble: str | None) -> None:
        """Have each recording process warn once that its batches are stuck; None withdraws that."""
        note = self.folder / "shipper-error"
        with suppress(OSError):
            if trouble is None:
                note.unlink()
            else:
                write_private_file(note, trouble.encode(errors="replace"))

    def check_format(self) -> None:
        version = ""
        with self.errors(), suppress(FileNotFoundError):
            version = (self.folder / "format").read_text(errors="replace").strip()
        if version.isdecimal() and int(version) != native.SPOOL_FORMAT:
            is_newer = int(version) > native.SPOOL_FORMAT
            fix = "Upgrade gputrail" if is_newer else "No release wrote it, so use another folder"
            raise SpoolError(
                f"the spool at {self.folder} has format {version}, but this gputrail reads format "
                f"{native.SPOOL_FORMAT}. {fix}; nothing was changed."
            )

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SpoolError(
                f"cannot use the spool at {self.folder} ({error}). Run as the user who records, "
                "or point --spool or GPUTRAIL_SPOOL at the right folder."
            ) from error


def _remove_if_done(folder: Path) -> None:
    """Removes a process's folder if it has no batches, and no lock so that none can come."""
    with suppress(OSError):
        if not (folder / "lock").exists() and _LEFT_OVERS.issuperset(os.listdir(folder)):
            for name in _LEFT_OVERS:
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()
