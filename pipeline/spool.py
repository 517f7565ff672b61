"""The spool as its readers see it. native/recorder/spool.h describes its files."""

import fcntl
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gputrail import _native
from gputrail.schemas.errors import SpoolError
from gputrail.schemas.locations import Location, location_of
from gputrail.schemas.private_files import make_private_folder, private_opener, write_private_file

log = logging.getLogger(__name__)

LEFT_TO_SHIPPER = "a shipper is sending the spool to Kafka, so it is not ingested here"

_PROCESS = re.compile(r"[0-9a-f]{32}")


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
        for failure in _native.recover(os.fsencode(self.folder)):
            self._warn_once(f"cannot recover a dead process yet: {failure}")

    def _warn_once(self, trouble: str) -> None:
        if trouble not in self._reported:
            self._reported.add(trouble)
            log.warning("%s", trouble)

    def waiting(self) -> list[Path]:
        """The published batches, each process's in order. Recovers dead processes first."""
        if not self.folder.exists():
            return []
        with self.errors():
            self._check_format()
            self.recover()
            batches: list[Path] = []
            for folder in self.folder.iterdir():
                if _PROCESS.fullmatch(folder.name):
                    batches += self._batches_of(folder)
        return sorted(batches, key=lambda batch: batch.name)

    def backlog(self) -> Backlog:
        files = []
        with suppress(OSError):
            for folder in self.folder.iterdir():
                for batch in self._batches_of(folder) if _PROCESS.fullmatch(folder.name) else ():
                    with suppress(OSError):
                        files.append(batch.stat())
        now = time.time()
        size = sum(max(file.st_size, file.st_blocks * 512) for file in files)
        return Backlog(len(files), size, max([0, *(now - file.st_mtime for file in files)]))

    def prepare(self) -> None:
        """Before writing to it, as a recorder does."""
        with self.errors():
            make_private_folder(self.folder)
            self._check_format()
            marker = self.folder / "format"
            with suppress(FileExistsError), open(marker, "x", opener=private_opener) as file:
                file.write(f"{_native.SPOOL_FORMAT}\n")

    def _batches_of(self, folder: Path) -> list[Path]:
        try:
            names = os.listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            self._warn_once(f"skipping what cannot be read in the spool: {error}")
            return []
        if not names:  # with no lock, its process has ended
            with suppress(OSError):
                folder.rmdir()
        return [folder / name for name in names if name.endswith(".otlp") and name[0] != "."]

    def read(self, batch: Path) -> bytes | None:
        """A batch's message; None if another reader has taken it, or if it cannot be read."""
        try:
            return batch.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            self._warn_once(f"skipping what cannot be read in the spool: {error}")
            return None

    def remove(self, batches: list[Path]) -> None:
        with self.errors():
            for batch in batches:
                batch.unlink(missing_ok=True)
        for folder in {batch.parent for batch in batches}:
            with suppress(OSError):
                folder.rmdir()  # only if it is empty

    def turn(self, *, wait: bool = True) -> AbstractContextManager[None]:
        """Blocks while another reader works, so that the two do not do the same work."""
        return self._lock("reader.lock", fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))

    @contextmanager
    def _lock(self, name: str, mode: int) -> Iterator[None]:
        with self.errors():
            lock = os.open(self.folder / name, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            with self.errors():
                fcntl.flock(lock, mode)
            yield
        finally:
            os.close(lock)

    @contextmanager
    def shipping(self) -> Iterator[None]:
        """Says, while the block runs, that these batches are meant for Kafka."""
        with self.errors():
            make_private_folder(self.folder)
        with self._lock("shipper.lock", fcntl.LOCK_SH):
            try:
                yield
            finally:
                self.tell_recorders(None)

    def has_shipper(self) -> bool:
        if not (self.folder / "shipper.lock").exists():
            return False
        with self._lock("probe.lock", fcntl.LOCK_EX):  # or we could take another asker for one
            try:
                with self._lock("shipper.lock", fcntl.LOCK_EX | fcntl.LOCK_NB):
                    return False
            except SpoolError as error:
                return isinstance(error.__cause__, BlockingIOError)

    def last_store(self) -> Location | None:
        """The store that this spool was last ingested into."""
        with suppress(OSError):
            return location_of(os.fsdecode((self.folder / "store").read_bytes()))
        return None

    def note_store(self, store: Location) -> None:
        if self.last_store() != store:
            with suppress(OSError):
                write_private_file(self.folder / "store", os.fsencode(str(store)))

    def tell_recorders(self, trouble: str | None) -> None:
        """Have each recording process warn once that its batches are stuck; None withdraws that."""
        note = self.folder / "shipper-error"
        with suppress(OSError):
            if trouble is None:
                note.unlink()
            else:
                write_private_file(note, trouble.encode(errors="replace"))

    def _check_format(self) -> None:
        try:
            version = (self.folder / "format").read_text(errors="replace").strip()
        except FileNotFoundError:
            return
        if version.isdecimal() and int(version) > _native.SPOOL_FORMAT:
            raise SpoolError(
                f"the spool at {self.folder} has format {version}, but this gputrail reads up to "
                f"{_native.SPOOL_FORMAT}. Upgrade gputrail; nothing was changed."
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
