"""The spool as its readers see it. native/recorder/spool.h describes its files."""

import fcntl
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gputrail import _native
from gputrail.schemas.errors import SpoolError

log = logging.getLogger(__name__)

_PROCESS = re.compile(r"[0-9a-f]{32}")


class Spool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._reported: set[str] = set()

    def recover(self) -> None:
        """Publish what dead processes left in their rings."""
        for failure in set(_native.recover(os.fsencode(self.folder))) - self._reported:
            self._reported.add(failure)
            log.warning("cannot recover a dead process yet: %s", failure)

    def waiting(self) -> list[Path]:
        """The published batches, each process's in order. Recovers dead processes first."""
        if not self.folder.exists():
            return []
        with self._errors():
            self._check_format()
            self.recover()
            batches: list[Path] = []
            for folder in self.folder.iterdir():
                if _PROCESS.fullmatch(folder.name):
                    batches += self._batches_of(folder)
        return sorted(batches, key=lambda batch: batch.name)

    @staticmethod
    def _batches_of(folder: Path) -> list[Path]:
        try:
            names = os.listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
        if not names:  # with no lock, its process has ended
            with suppress(OSError):
                folder.rmdir()
        return [folder / name for name in names if name.endswith(".otlp") and name[0] != "."]

    def read(self, batch: Path) -> bytes | None:
        """A batch's message, or None if another reader has taken it."""
        with self._errors(), suppress(FileNotFoundError):
            return batch.read_bytes()
        return None

    def remove(self, batches: list[Path]) -> None:
        with self._errors():
            for batch in batches:
                batch.unlink(missing_ok=True)
        for folder in {batch.parent for batch in batches}:
            with suppress(OSError):
                folder.rmdir()  # only if it is empty

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Blocks while another reader works, so that the two do not do the same work."""
        with self._errors():
            lock = os.open(self.folder / "reader.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            with self._errors():
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            os.close(lock)

    def tell_recorders(self, trouble: str | None) -> None:
        """Have each recording process warn once that its batches are stuck; None withdraws that."""
        note = self.folder / "shipper-error"
        with suppress(OSError):
            if trouble is None:
                note.unlink()
            else:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                note.write_text(trouble)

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
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SpoolError(
                f"cannot use the spool at {self.folder} ({error}). Run as the user who records, "
                "or point --spool or GPUTRAIL_SPOOL at the right folder."
            ) from error
