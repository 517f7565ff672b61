"""Puts received messages in the spool, and syncs them."""

import os
import shutil
import threading
import time
import uuid

from gputrail.pipeline.spool import destinations
from gputrail.pipeline.spool.destinations import Destination
from gputrail.pipeline.spool.files import Spool
from gputrail.schemas.errors import ServerBusy
from gputrail.schemas.store.private_files import (
    make_private_folder,
    private_opener,
    write_private_file,
)
from gputrail.sinks.storage.backends.folder import sync

_MEASURE_SECONDS = 1
_BLOCK_BYTES = 4096


class Inbox:
    """Writes each request as a folder, which readers take for that of a process that ended."""

    def __init__(self, spool: Spool, max_bytes: int, destination: Destination) -> None:
        self._spool, self._max_bytes, self._destination = spool, max_bytes, destination
        self._lock = threading.Lock()
        self._used_bytes, self._measured = 0, float("-inf")

    def put(self, messages: list[bytes]) -> None:
        """Writes and syncs them. If an error leaves any, the ledger drops their duplicates."""
        self._reserve(sum(max(len(message), _BLOCK_BYTES) for message in messages))
        folder = self._spool.folder / uuid.uuid4().hex
        draft = folder.with_suffix(".new")  # recovery removes one that a kill has left
        with self._spool.errors():
            try:
                make_private_folder(draft)
                write_private_file(draft / destinations.FILE, self._destination.encode())
                for number, message in enumerate(messages):
                    with open(draft / f"{number:012}.otlp", "wb", opener=private_opener) as file:
                        file.write(message)
                        file.flush()
                        os.fsync(file.fileno())
                sync(draft)
                draft.rename(folder)
            except OSError:
                shutil.rmtree(draft, ignore_errors=True)
                raise
            sync(self._spool.folder)

    def _reserve(self, size: int) -> None:
        with self._lock:
            if time.monotonic() - self._measured > _MEASURE_SECONDS:
                self._spool.prepare()
                self._used_bytes = self._spool.backlog().size_bytes
                self._measured = time.monotonic()
            if self._used_bytes and self._used_bytes + size > self._max_bytes:
                raise ServerBusy("the spool is full. Send again later, or raise --spool-bytes.")
            self._used_bytes += size
