"""A store under a prefix in an S3 bucket. An object is whole and durable once it is written."""

import errno
import io
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from gputrail.schemas.errors import StoreError
from gputrail.schemas.store.locations import BucketPath
from gputrail.sinks.storage.backends import s3_client
from gputrail.sinks.storage.backends.backend import (
    MAINTENANCE,
    Backend,
    Draft,
    Status,
    one_line,
    plain_text,
    renewing,
)
from gputrail.sinks.storage.backends.ranged_file import SMALL_BYTES, RangedFile
from gputrail.sinks.storage.backends.s3_client import as_os_errors
from gputrail.sinks.storage.backends.s3_environment import without_unrelated_variables

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import S3Store

_PART_BYTES = 16 << 20
_PARTS_AT_ONCE = 4

# An upload that is slower than this is taken to be stuck.
_SLOWEST_BYTES_PER_SECOND = 2048

_LOCK = f"{MAINTENANCE}/turn"
LEASE_SECONDS = 60.0


def _status(meta: "ObjectMeta") -> Status:
    return Status(meta["size"], int(meta["last_modified"].timestamp() * 1e9), meta["e_tag"])


class Bucket(Backend):
    location: BucketPath
    read_advice = "Check the server, and the AWS_ variables."

    def __init__(self, location: BucketPath) -> None:
        self.location = location
        self._client = s3_client.client(location.bucket)
        self._is_checked = False

    def delta_options(self) -> dict[str, str]:
        return s3_client.delta_options()

    def opening_table(self) -> AbstractContextManager[None]:
        return without_unrelated_variables()

    def as_os_error(self, error: Exception) -> OSError:
        if isinstance(error, OSError) and error.errno:  # this backend has explained it already
            return type(error)(error.errno, error.strerror)
        text = plain_text(error)
        return s3_client.os_error(text, one_line(text.partition("<")[0]))

    def prepare(self) -> None:
        self.check_commits()

    def check_commits(self) -> None:
        """Some servers ignore `If-None-Match`, and would lose one of two commits in silence."""
        if self._is_checked:
            return
        name = f"{MAINTENANCE}/check-{uuid.uuid4().hex}"
        self.write(name, b"first")
        try:
            self._is_checked = not self._create(name, b"second")
        finally:
            with suppress(OSError):
                self.delete([name])
        if not self._is_checked:
            raise StoreError(
                f"the server of {self.location} ignores conditional writes (If-None-Match), so "
                "commits could overwrite each other. Upgrade it, or use a local folder."
            )

    def may_write(self) -> bool:
        return True  # S3 cannot be asked, except by trying

    def names(self, folder: str) -> list[str]:
        with as_os_errors():
            found = self._client.list_with_delimiter(self._key(folder))["objects"]
        return [meta["path"].rpartition("/")[2] for meta in found]

    def data_names(self) -> set[str]:
        with as_os_errors():
            folders = self._client.list_with_delimiter(self.location.key)["common_prefixes"]
            names = [
                meta["path"].removeprefix(self.location.key).lstrip("/")
                for folder in folders
                if folder.rpartition("/")[2].startswith("row_kind=")
                for page in self._client.list(folder, chunk_size=1000)
                for meta in page
            ]
        return {name for name in names if name.count("/") == 2 and "/day=" in name}

    def status(self, name: str) -> Status | None:
        with suppress(FileNotFoundError), as_os_errors():
            return _status(self._client.head(self._key(name)))
        return None

    def read(self, name: str) -> bytes:
        with as_os_errors():
            return bytes(self._client.get(self._key(name)).bytes())

    def read_range(self, name: str, start: int, end: int) -> bytes:
        with as_os_errors():
            return bytes(self._client.get_range(self._key(name), start=start, end=end))

    def open(self, name: str) -> pa.NativeFile:
        if (status := self.status(name)) is None:
            raise FileNotFoundError(errno.ENOENT, "it is missing")
        if status.size_bytes <= SMALL_BYTES:
            return pa.BufferReader(self.read(name))
        return pa.PythonFile(RangedFile(partial(self.read_range, name), status.size_bytes), "r")

    def write(self, name: str, content: bytes) -> None:
        key = self._key(name)
        self._send(name, len(content), lambda client: client.put(key, content, use_multipart=False))

    def upload(self, name: str, file: io.BufferedReader) -> Status:
        def put(client: "S3Store") -> None:
            file.seek(0)
            client.put(
                self._key(name), file, chunk_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE
            )

        size = os.fstat(file.fileno()).st_size
        self._send(name, min(size, _PART_BYTES * _PARTS_AT_ONCE), put)
        return Status(size, time.time_ns())

    def _send(self, name: str, bytes_at_once: int, put: Callable[["S3Store"], object]) -> None:
        """A slow link and a silent server both time out. Only the first is given more time."""
        with suppress(TimeoutError), as_os_errors():
            put(self._client)
            return
        self.status(name)  # which fails if the server is silent
        with as_os_errors():
            put(s3_client.client(self.location.bucket, bytes_at_once / _SLOWEST_BYTES_PER_SECOND))

    def draft(self, name: str) -> Draft:
        return _Draft(self, name)

    def copy(self, name: str, to: str) -> None:
        if self.status(name) is None:  # servers differ in their error for a missing source
            raise FileNotFoundError(errno.ENOENT, "it is missing")
        with as_os_errors():
            self._client.copy(self._key(name), self._key(to))

    def delete(self, names: Iterable[str]) -> None:
        for name in names:  # not all servers take many in one request
            with suppress(FileNotFoundError), as_os_errors():
                self._client.delete(self._key(name))

    @contextmanager
    def maintenance_lock(self) -> Iterator[bool]:
        """The lock is a lease. A wrong clock or a long pause can give it to two processes."""
        if not self._try_lock():
            yield False
            return
        try:
            with renewing(partial(self.write, _LOCK, b""), LEASE_SECONDS / 4):
                yield True
        finally:
            with suppress(OSError):
                self.delete([_LOCK])

    def _try_lock(self) -> bool:
        if (held := self.status(_LOCK)) is not None:
            if abs(time.time_ns() - held.modified_ns) < LEASE_SECONDS * 1e9:
                return False
            self.delete([_LOCK])
        return self._create(_LOCK, b"")

    def _create(self, name: str, content: bytes) -> bool:
        with suppress(FileExistsError), as_os_errors():
            self._client.put(self._key(name), content, mode="create")
            return True
        return False

    def _key(self, name: str) -> str:
        return (self.location / name).key


class _Draft(Draft):
    """Writes to a local file that has no name, so that a kill leaves nothing behind."""

    def __init__(self, bucket: Bucket, name: str) -> None:
        self._bucket, self._name = bucket, name
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._path = f"/proc/self/fd/{self._file.fileno()}"
        self.sink = pa.OSFile(self._path, "wb")
        self.is_visible = False

    def publish(self) -> Status:
        self.is_visible = True  # also if the answer is lost
        with open(self._path, "rb") as file:
            return self._bucket.upload(self._name, file)

    def close(self) -> None:
        with self._file:
            self.sink.close()
