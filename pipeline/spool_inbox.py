"""Puts received messages in the spool, and syncs them."""

import os
import threading
import time
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path

from gputrail.pipeline.spool import Spool
from gputrail.schemas.errors import Busy
from gputrail.schemas.private_files import make_private_folder
from gputrail.sinks.places.folder import sync

_MEASURE_SECONDS = 1
_BLOCK_BYTES = 4096
_UNFINISHED = ".receiving"
_STALE_SECONDS = 3600


class Inbox:
    """To readers it is one more process's folder. It has no lock, so they remove it when empty."""

    def __init__(self, spool: Spool, max_bytes: int) -> None:
        self._spool, self._max_bytes = spool, max_bytes
        self._folder = spool.folder / uuid.uuid4().hex
        self._numbers = count()
        self._lock = threading.Lock()
        self._used_bytes, self._measured = 0, float("-inf")
        for file in spool.folder.glob(f"*/*{_UNFINISHED}"):
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > _STALE_SECONDS:
                    file.unlink()

    def put(self, messages: list[bytes]) -> None:
        """They are on disk when this returns. After an error some may be, and the ledger drops
        those when they are sent again."""
        self._reserve(sum(max(len(message), _BLOCK_BYTES) for message in messages))
        with self._spool.errors():
            for message in messages:
                self._write(self._folder / f"{next(self._numbers):012}.otlp", message)
            with suppress(FileNotFoundError):  # a reader has been and gone
                sync(self._folder)
            sync(self._spool.folder)

    def _reserve(self, size: int) -> None:
        with self._lock:
            if time.monotonic() - self._measured > _MEASURE_SECONDS:
                self._spool.prepare()
                self._used_bytes = self._spool.backlog().size_bytes
                self._measured = time.monotonic()
            if self._used_bytes and self._used_bytes + size > self._max_bytes:
                raise Busy("the spool is full. Send again later, or raise --spool-bytes.")
            self._used_bytes += size

    def _write(self, batch: Path, message: bytes) -> None:
        unfinished = batch.with_suffix(_UNFINISHED)
        while True:
            make_private_folder(self._folder)
            with suppress(FileNotFoundError):  # a reader removed the folder in between
                descriptor = os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                break
        try:
            with open(descriptor, "wb") as file:
                file.write(message)
                file.flush()
                os.fsync(descriptor)
            unfinished.rename(batch)
        finally:
            unfinished.unlink(missing_ok=True)
