"""Lets DuckDB read through a backend. Its own httpfs is not in its wheel."""

import errno
import functools
import io
import threading
import time
from collections import OrderedDict
from datetime import UTC, datetime
from typing import Any

from fsspec import AbstractFileSystem

from gputrail.sinks.storage.backends import locate
from gputrail.sinks.storage.backends.backend import Status
from gputrail.sinks.storage.backends.ranged_file import SMALL_BYTES, RangedFile

# A store's files never change, unless one is restored from a backup.
_TRUSTED_SECONDS = 600

_CACHE_BYTES = 64 << 20


class _Cache:
    """Keeps the parts of files that were read last, as DuckDB asks for each again and again."""

    def __init__(self) -> None:
        self._parts: OrderedDict[object, bytes] = OrderedDict()
        self._size, self._lock = 0, threading.Lock()

    def fetch(self, path: str, status: Status, start: int, end: int) -> bytes:
        if status.size_bytes <= SMALL_BYTES and end - start < status.size_bytes:
            return self.fetch(path, status, 0, status.size_bytes)[start:end]
        part = path, status, start, end
        with self._lock:
            if part in self._parts:
                self._parts.move_to_end(part)
                return self._parts[part]
        backend, name = locate(path)
        content = backend.read_range(name, start, end)
        with self._lock:
            if len(content) <= SMALL_BYTES and part not in self._parts:
                self._parts[part] = content
                self._size += len(content)
            while self._size > _CACHE_BYTES:
                self._size -= len(self._parts.popitem(last=False)[1])
        return content


_cache = _Cache()


class ReadOnlyFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """The files of one URL scheme."""

    cachable = False

    def __init__(self, scheme: str) -> None:
        super().__init__()
        self.protocol = scheme
        self._cached_status = functools.lru_cache(maxsize=50_000)(_fetch_status)

    def glob(self, path: str, *_: Any, **__: Any) -> list[str]:
        return [path]  # the log has named it

    def info(self, path: str, **_: Any) -> dict[str, object]:
        return {"name": path, "type": "file", "size": self._status(path).size_bytes}

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self._status(path).modified_ns / 1e9, UTC)

    def open(self, path: str, mode: str = "rb", *_: Any, **__: Any) -> io.RawIOBase:
        if mode != "rb":
            raise PermissionError(errno.EACCES, "a query cannot write to the store")
        status = self._status(path)
        return RangedFile(
            functools.partial(_cache.fetch, self.unstrip_protocol(path), status), status.size_bytes
        )

    def _status(self, path: str) -> Status:
        period = time.monotonic() // _TRUSTED_SECONDS
        return self._cached_status(self.unstrip_protocol(path), period)


def _fetch_status(url: str, _period: float) -> Status:
    backend, name = locate(url)
    if (status := backend.status(name)) is None:
        raise FileNotFoundError(errno.ENOENT, f"{url} is missing")
    return status
