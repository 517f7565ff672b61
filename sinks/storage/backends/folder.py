"""A store in a local folder."""

import fcntl
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from gputrail.schemas.errors import StoreError
from gputrail.schemas.store.private_files import make_private_folder
from gputrail.sinks.storage.backends.backend import (
    LOG,
    MAINTENANCE,
    Backend,
    Disk,
    Draft,
    Status,
    renewing,
)
from gputrail.sinks.storage.backends.modes import make_folder, set_permissions

if TYPE_CHECKING:
    import pyarrow as pa

LEASE_SECONDS = 30.0


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _arrow_file(path: Path, mode: str) -> "pa.NativeFile":
    import pyarrow as pa  # a query opens its files through DuckDB, and need not wait for this

    return pa.OSFile(os.fsencode(path), mode)


class _Draft(Draft):
    is_visible = True

    def __init__(self, store: Path, name: str) -> None:
        self._store, self._name = store, Path(name)
        self.sink = _arrow_file(store / name, "wb")
        set_permissions(store, store / name)

    def publish(self) -> Status:
        for path in [self._name, *self._name.parents]:
            sync(self._store / path)
        found = (self._store / self._name).stat()
        return Status(found.st_size, found.st_mtime_ns)

    def close(self) -> None:
        self.sink.close()


class Folder(Backend):
    location: Path
    read_advice = "Check its permissions. If its _delta_log is damaged, restore that from a backup."

    def __init__(self, location: Path) -> None:
        self.location = location

    def delta_options(self) -> None:
        return None

    def prepare(self) -> None:
        if re.search(r"\\|%[0-9a-fA-F]{2}", str(self.location.resolve())):
            raise StoreError(
                f"a store cannot lie at {self.location}: Delta misreads a backslash or a % escape "
                "in a path. Choose another with --store or GPUTRAIL_STORE."
            )
        make_private_folder(self.location)
        (self.location / LOG).mkdir(mode=0o700, exist_ok=True)

    def check_commits(self) -> None:
        """A commit is a hard link, which never overwrites."""

    def may_write(self) -> bool:
        return os.access(self.location, os.W_OK)

    def disk(self) -> Disk | None:
        with suppress(OSError):
            usage = shutil.disk_usage(self.location)
            if usage.total > 0:  # some network file systems give only zeroes
                return Disk(usage.total, usage.free)
        return None

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(self.location / folder)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def data_names(self) -> set[str]:
        return {
            f"{day.parent.name}/{day.name}/{name}"
            for day in self.location.glob("row_kind=*/day=*/")
            for name in os.listdir(day)
        }

    def status(self, name: str) -> Status | None:
        try:
            found = (self.location / name).stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Status(found.st_size, found.st_mtime_ns)

    def read(self, name: str) -> bytes:
        return (self.location / name).read_bytes()

    def open(self, name: str) -> "pa.NativeFile":
        return _arrow_file(self.location / name, "rb")

    def write(self, name: str, content: bytes) -> None:
        path = self._with_folder(name)
        descriptor, draft = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
            set_permissions(self.location, Path(draft))
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)

    def draft(self, name: str) -> Draft:
        self._with_folder(name)
        return _Draft(self.location, name)

    def copy(self, name: str, to: str) -> None:
        path = self._with_folder(to)
        with suppress(FileExistsError):
            os.link(self.location / name, path)
        sync(path.parent)
        sync(self.location)

    def move(self, name: str, to: str) -> None:
        (self.location / name).rename(self._with_folder(to))

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self.location / name).unlink(missing_ok=True)

    @contextmanager
    def maintenance_lock(self) -> Iterator[bool]:
        """The holder keeps touching the lock file, so a suspended holder loses the lock."""
        if (lock := self._try_lock()) is None:
            yield False
            return
        with lock, renewing(partial(os.utime, lock.fileno()), LEASE_SECONDS / 4):
            yield True

    def _try_lock(self) -> BinaryIO | None:
        path = self._with_folder(f"{MAINTENANCE}/lock")
        with ExitStack() as stack:
            lock = stack.enter_context(path.open("ab"))
            set_permissions(self.location, path)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if abs(time.time() - os.fstat(lock.fileno()).st_mtime) > LEASE_SECONDS:
                    path.unlink(missing_ok=True)  # the next try makes a new one
                return None
            os.utime(lock.fileno())
            stack.pop_all()
            return lock

    def set_permissions(self, name: str) -> None:
        set_permissions(self.location, self.location / name)

    def sync(self, names: Iterable[str]) -> None:
        for name in (*names, LOG, "."):
            with suppress(FileNotFoundError):
                sync(self.location / name)

    def remove_empty_folders(self, deleted: Iterable[str]) -> None:
        for day in {(self.location / name).parent for name in deleted}:
            with suppress(OSError):
                if day.name < max(os.listdir(day.parent)):
                    day.rmdir()

    def _with_folder(self, name: str) -> Path:
        path = self.location / name
        if path.parent != self.location:
            make_folder(self.location, path.parent)
        return path
