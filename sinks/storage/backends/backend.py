"""What a store needs of the place that holds its files."""

import errno
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple

import pyarrow as pa

from gputrail.schemas.errors import StoreError
from gputrail.schemas.store.locations import Location

LOG = "_delta_log"
MAINTENANCE = "_maintenance"


class Status(NamedTuple):
    size_bytes: int
    modified_ns: int
    tag: str | None = None  # changes with the content, where times are too coarse to tell


class Disk(NamedTuple):
    total_bytes: int
    free_bytes: int


@contextmanager
def renewing(renew: Callable[[], object], every_seconds: float) -> Iterator[None]:
    """Renews a lease from a thread while the block runs."""
    done = threading.Event()

    def keep_renewing() -> None:
        while not done.wait(every_seconds):
            with suppress(OSError):
                renew()

    thread = threading.Thread(target=keep_renewing, name="lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Draft(ABC):
    """A new file, while it is written."""

    sink: pa.NativeFile
    is_placed: bool  # whether others can see it yet

    @abstractmethod
    def publish(self) -> Status:
        """Once `sink` is closed. When this returns, the file would outlast a power cut."""

    @abstractmethod
    def close(self) -> None:
        """Let go of what writing it took."""


class Backend(ABC):
    """Names are relative, with slashes. Calls block, and each failure is an OSError."""

    location: Location

    @abstractmethod
    def delta_options(self) -> dict[str, str] | None:
        """delta-rs's `storage_options`."""

    @abstractmethod
    def prepare(self) -> None:
        """Make room for a new store."""

    @abstractmethod
    def check_commits(self) -> None:
        """Refuse a place where one commit could overwrite another."""

    @abstractmethod
    def may_write(self) -> bool: ...

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """Of the files in it, without the folder's. None if it is not there."""

    @abstractmethod
    def data_names(self) -> set[str]:
        """Of all the files in the partitions' folders."""

    @abstractmethod
    def status(self, name: str) -> Status | None:
        """None if it is not there."""

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def open(self, name: str) -> pa.NativeFile: ...

    @abstractmethod
    def write(self, name: str, content: bytes, *, durable: bool = False) -> None:
        """A reader sees the old content or the new."""

    @abstractmethod
    def draft(self, name: str) -> Draft: ...

    @abstractmethod
    def copy(self, name: str, to: str) -> None:
        """Durably. The copy may exist already."""

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """In this order, where that can be. They need not exist."""

    @abstractmethod
    def turn(self) -> AbstractContextManager[bool]:
        """Whether this process may maintain the store. Two would only repeat each other's work."""

    def recall(self, name: str) -> bytes:
        """Read a record that is begun anew after an OSError. An outage is a StoreError instead."""
        try:
            return self.read(name)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            raise StoreError(f"cannot read {self.location / name} ({error.strerror}).") from error

    def disk(self) -> Disk | None:
        """None where room has no limit that is known."""
        return None

    def move(self, name: str, to: str) -> None:
        self.copy(name, to)
        self.delete([name])

    def adopt(self, name: str) -> None:  # noqa: B027
        """Give the store's permissions to a file that delta-rs wrote."""

    def sync(self, names: Iterable[str]) -> None:  # noqa: B027
        """Make durable those of delta-rs's files that exist."""

    def tidy(self, deleted: Iterable[str]) -> None:  # noqa: B027
        """Remove the folders that these have left empty, where no worker still writes."""
