"""Lets DuckDB read a bucket. Its own way, httpfs, is not in its wheel and would be downloaded."""

import errno
import functools
import io
import threading
import time
from collections import OrderedDict
from datetime import UTC, datetime
from typing import Any

from fsspec import AbstractFileSystem

from gputrail.schemas.store.locations import S3_SCHEME, S3Path
from gputrail.sinks.storage.backends.backend import Status
from gputrail.sinks.storage.backends.bucket import SMALL_BYTES, Bucket, Object

# A store's files never change, unless one is restored from a backup.
_TRUSTED_SECONDS = 600

_CACHE_BYTES = 64 << 20


class _Recent:
    """The parts of files that were read last. DuckDB asks for each again and again."""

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
        bucket, key = _split(path)
        content = bucket.read_range(key, start, end)
        with self._lock:
            if len(content) <= SMALL_BYTES and part not in self._parts:
                self._parts[part] = content
                self._size += len(content)
            while self._size > _CACHE_BYTES:
                self._size -= len(self._parts.popitem(last=False)[1])
        return content


_recent = _Recent()


class ReadOnlyS3(AbstractFileSystem):  # type: ignore[misc]
    protocol = "s3"
    cachable = False

    def __init__(self) -> None:
        super().__init__()
        self._status = functools.lru_cache(maxsize=50_000)(self._ask)

    def glob(self, path: str, *_: Any, **__: Any) -> list[str]:
        return [path]  # the log has named it

    def info(self, path: str, **_: Any) -> dict[str, object]:
        return {"name": path, "type": "file", "size": self._known(path).size_bytes}

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self._known(path).modified_ns / 1e9, UTC)

    def open(self, path: str, mode: str = "rb", *_: Any, **__: Any) -> io.RawIOBase:
        if mode != "rb":
            raise PermissionError(errno.EACCES, "a query cannot write to S3")
        status = self._known(path)
        return Object(functools.partial(_recent.fetch, path, status), status.size_bytes)

    def _known(self, path: str) -> Status:
        return self._status(path.removeprefix(S3_SCHEME), time.monotonic() // _TRUSTED_SECONDS)

    def _ask(self, path: str, _period: float) -> Status:
        bucket, key = _split(path)
        if (status := bucket.status(key)) is None:
            raise FileNotFoundError(errno.ENOENT, f"{S3_SCHEME}{path} is missing")
        return status


def _split(path: str) -> tuple[Bucket, str]:
    bucket, _, key = path.removeprefix(S3_SCHEME).partition("/")
    return Bucket(S3Path(bucket)), key
