"""The interface of a storage backend. The package's `__init__` says how to add one."""

import errno
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, NamedTuple

from gputrail.schemas.errors import StoreError
from gputrail.schemas.store.locations import Location

if TYPE_CHECKING:
    import pyarrow as pa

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


def plain_text(error: Exception) -> str:
    """Returns a message of delta-rs without its terminal colours."""
    return re.sub(r"\x1b\[\d+m", "", str(error))


def one_line(text: str) -> str:
    """Shortens a message of delta-rs to a line, without Rust's backtrace."""
    return " ".join(re.split(r"\s+0: ", text)[0].split())[:300]


class Draft(ABC):
    """A new data file, while it is being written."""

    sink: "pa.NativeFile"  # Parquet's writer writes to this
    is_visible: bool  # whether other processes can see the file yet

    @abstractmethod
    def publish(self) -> Status:
        """Makes the file visible and durable. It is called after `sink` has been closed."""

    @abstractmethod
    def close(self) -> None:
        """Releases the sink and any temporary file, whether or not the file was published."""


class Backend(ABC):
    """The files of one store.

    Names are relative to `location`, with slashes. Calls block, and each failure is an OSError:
    FileNotFoundError for a missing file, PermissionError for a refusal that no wait will end, and
    the number EIO for any failure of a server. One with no number is taken for damage to the file.
    """

    location: Location
    read_advice: str  # the sentence that tells the user what to check if the store cannot be read

    @abstractmethod
    def delta_options(self) -> dict[str, str] | None:
        """Returns the `storage_options` with which delta-rs reaches the same files."""

    @abstractmethod
    def prepare(self) -> None:
        """Gets ready for a new store, or raises StoreError if one cannot be made here."""

    @abstractmethod
    def check_commits(self) -> None:
        """Raises StoreError if one commit could overwrite another. It runs before each commit."""

    @abstractmethod
    def may_write(self) -> bool:
        """Returns False only if it is known that this process may not write to the store."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """Lists the files in a folder by their base names. A missing folder has none."""

    @abstractmethod
    def data_names(self) -> set[str]:
        """Lists every file that matches `row_kind=*/day=*/*`, committed or not."""

    @abstractmethod
    def status(self, name: str) -> Status | None:
        """Returns a file's size and time, or None if it is missing."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """Returns the whole content of a file."""

    @abstractmethod
    def open(self, name: str) -> "pa.NativeFile":
        """Opens a file for reading at any offset."""

    @abstractmethod
    def write(self, name: str, content: bytes) -> None:
        """Creates or replaces a small file, so that a reader sees the old content or the new."""

    @abstractmethod
    def draft(self, name: str) -> Draft:
        """Begins a new data file, which may be too large to hold in memory."""

    @abstractmethod
    def copy(self, name: str, to: str) -> None:
        """Makes a durable copy of a file. It is no error if the copy exists already."""

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Deletes these files, in this order if it can. It is no error if one is missing."""

    @abstractmethod
    def maintenance_lock(self) -> AbstractContextManager[bool]:
        """Tries to lock the store for maintenance, without waiting, and yields whether it did.

        The lock must pass on if its holder dies or is suspended; see `renewing`. Two holders only
        repeat each other's work.
        """

    # The methods below have defaults.

    def read_range(self, name: str, start: int, end: int) -> bytes:
        with self.open(name) as file:
            return bytes(file.read_at(end - start, start))

    def read_record(self, name: str) -> bytes:
        """Reads a file that its caller starts anew after an OSError. An outage is a StoreError."""
        try:
            return self.read(name)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            raise StoreError(f"cannot read {self.location / name} ({error.strerror}).") from error

    def move(self, name: str, to: str) -> None:
        self.copy(name, to)
        self.delete([name])

    def disk(self) -> Disk | None:
        """Returns the size and free space of the store's disk, or None if no limit is known."""
        return None

    def opening_table(self) -> AbstractContextManager[None]:
        """Returns a context in which delta-rs opens or creates the table."""
        return nullcontext()

    def as_os_error(self, error: Exception) -> OSError:
        """Turns an error of delta-rs into one like this backend's own, with a one-line message."""
        return OSError(one_line(plain_text(error)))

    def set_permissions(self, name: str) -> None:  # noqa: B027
        """Gives the store's permissions to a file that delta-rs wrote."""

    def sync(self, names: Iterable[str]) -> None:  # noqa: B027
        """Makes these files of delta-rs durable, and skips any that is missing."""

    def remove_empty_folders(self, deleted: Iterable[str]) -> None:  # noqa: B027
        """Removes the folders that these files have left empty, unless a worker may write there."""
