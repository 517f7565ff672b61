"""The store's Delta table: opening it, listing its files, and committing to it."""

import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import CommitProperties, DeltaTable, Schema, Transaction
from deltalake.exceptions import CommitFailedError, DeltaError

from gputrail.schemas import tables
from gputrail.schemas.errors import StoreError, StoreNotFound
from gputrail.schemas.tables import RowKind
from gputrail.sinks.staging import Staging, sync, write_errors

_FORMAT_KEY = "gputrail.format"
_CONFIGURATION = {
    _FORMAT_KEY: str(tables.STORE_FORMAT),
    # A commit's time grows with the length of the log.
    "delta.checkpointInterval": "50",
    "delta.logRetentionDuration": "interval 30 minutes",
}
_COMMIT_SECONDS = 60
_MAX_FAILURES = 3


@dataclass(frozen=True)
class Advance:
    """How a commit moves one source's position."""

    began: int | None
    reached: int


def store_exists(folder: Path) -> bool:
    try:
        return any(
            file.suffix in (".json", ".parquet") for file in (folder / "_delta_log").iterdir()
        )
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        return True  # opening it will say what is wrong


class DeltaStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not store_exists(folder):
            raise StoreNotFound(
                f"there is no store at {folder}. Record something first (try `gputrail demo`), "
                "or name the store with --store or GPUTRAIL_STORE."
            )
        with self._read_errors():
            self._table = DeltaTable(folder)
        self._seen = self.version, self._stamp(self.version)
        self._check_format()

    @classmethod
    def open_or_create(cls, folder: Path) -> Self:
        if not store_exists(folder):
            if re.search(r"\\|%[0-9a-fA-F]{2}", str(folder.resolve())):
                raise StoreError(
                    f"a store cannot lie at {folder}: Delta misreads a backslash or a % escape in "
                    "a path. Choose another with --store or GPUTRAIL_STORE."
                )
            with write_errors(folder):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                try:
                    DeltaTable.create(
                        folder,
                        tables.TABLE,
                        partition_by=tables.PARTITIONS.names,
                        configuration=_CONFIGURATION,
                        commit_properties=CommitProperties(max_commit_retries=0),
                        raise_if_key_not_exists=False,
                    )
                except DeltaError as error:
                    if not store_exists(folder):  # if it does, another worker was quicker
                        raise OSError(_one_line(error)) from error
                _sync_log(folder, 0)
        return cls(folder)

    @property
    def id(self) -> str:
        return str(self._table.metadata().id)

    @property
    def version(self) -> int:
        return self._table.version()

    def refresh(self) -> None:
        """See the commits that were made since. Nothing else here changes what is seen."""
        with self._read_errors():
            version, stamp = self._seen
            if self._stamp(version) == stamp:
                self._table.update_incremental()
            else:  # it was made anew, or its log was cleaned up to there
                self._table = DeltaTable(self.folder)
        self._seen = self.version, self._stamp(self.version)
        self._check_format()

    def _stamp(self, version: int) -> int | None:
        with suppress(OSError):
            return (self.folder / "_delta_log" / f"{version:020}.json").stat().st_mtime_ns
        return None

    def files(self, kind: RowKind) -> list[str]:
        """The log's own list, oldest first. The folder also holds files that are not committed."""
        with self._read_errors():
            return sorted(
                self._table.file_uris(file_pruning_predicate=[("row_kind", "=", kind.value)])
            )

    def read(self, file: str, columns: list[str]) -> pa.Table:
        try:
            with pq.ParquetFile(file) as parquet:
                rows = parquet.read(columns, use_threads=False)
            # A file that delta-rs has rewritten gives its text as string_view.
            return rows.cast(pa.schema(map(tables.TABLE.field, rows.column_names)))
        except (OSError, pa.ArrowException) as error:
            raise StoreError(
                f"cannot read {file} ({_one_line(error)}). Restore it from a backup, or start "
                "another store with --store."
            ) from error

    def position(self, source: str) -> int | None:
        with self._read_errors():
            return self._table.transaction_version(source)

    def commit(
        self, staging: Staging, advances: Mapping[str, Advance], still_new: Callable[[], bool]
    ) -> bool:
        """Add the files and move the positions, as one step that is on disk when this returns.

        False means that the work was overtaken and must be read again: a position is not where it
        began, or `still_new` says no. That is also the answer after a commit that reported an
        error and yet happened, which is safe, as reading again finds only duplicates.
        """
        actions = staging.finish()
        if not actions and not advances:
            return True
        # With no retries of its own, delta-rs fails if anyone has committed since our refresh. So
        # each commit is checked against the very version that it follows.
        properties = CommitProperties(
            app_transactions=[Transaction(key, moved.reached) for key, moved in advances.items()],
            max_commit_retries=0,
        )
        self._add_new_columns()
        deadline = time.monotonic() + _COMMIT_SECONDS
        failures = 0
        while True:
            self.refresh()
            fenced = any(self.position(key) != moved.began for key, moved in advances.items())
            if fenced or not still_new():
                with write_errors(self.folder):
                    _sync_log(self.folder, self.version)  # we are about to rely on it
                return False
            staging.offered = True
            version = self.version + 1
            with write_errors(self.folder):
                try:
                    self._table.create_write_transaction(
                        list(actions),
                        "append",
                        self._table.schema(),
                        partition_by=tables.PARTITIONS.names,
                        commit_properties=properties,
                    )
                except (DeltaError, OSError) as error:
                    failures += not isinstance(error, CommitFailedError)
                    if failures == _MAX_FAILURES or time.monotonic() > deadline:
                        raise OSError(_one_line(error)) from error
                    time.sleep(random.uniform(0, 0.05))
                    continue
                _sync_log(self.folder, version)
            return True

    def _add_new_columns(self) -> None:
        """To an earlier release's store. Other Delta tools drop what its schema does not name."""
        known = {field.name for field in self._table.schema().fields}
        if missing := [field for field in tables.TABLE if field.name not in known]:
            # Most likely another worker was quicker. If not, the next commit tries again.
            with suppress(DeltaError, OSError):
                self._table.alter.add_columns(
                    Schema.from_arrow(pa.schema(missing)).fields,
                    commit_properties=CommitProperties(max_commit_retries=0),
                )
                _sync_log(self.folder, self.version)

    def _check_format(self) -> None:
        version = self._table.metadata().configuration.get(_FORMAT_KEY, "")
        if not version.isdecimal():
            raise StoreError(
                f"{self.folder} is a Delta table, but not a gputrail store. Choose another folder "
                "with --store or GPUTRAIL_STORE."
            )
        if int(version) > tables.STORE_FORMAT:
            raise StoreError(
                f"the store at {self.folder} has format {version}, but this gputrail reads up to "
                f"{tables.STORE_FORMAT}. Upgrade gputrail; nothing was changed."
            )

    @contextmanager
    def _read_errors(self) -> Iterator[None]:
        try:
            yield
        except (DeltaError, OSError) as error:
            raise StoreError(
                f"cannot read the store at {self.folder} ({_one_line(error)}). Check its "
                "permissions. If a power cut tore the newest file in _delta_log, move that away."
            ) from error


def _sync_log(folder: Path, version: int) -> None:
    """delta-rs does not sync a local commit, and we delete the source's copy right after it."""
    log = folder / "_delta_log"
    names = f"{version:020}.json", f"{version:020}.checkpoint.parquet", "_last_checkpoint"
    for path in (*(log / name for name in names), log, folder):
        with suppress(FileNotFoundError):
            sync(path)


def _one_line(error: Exception) -> str:
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    return " ".join(re.split(r"\s+0: ", text)[0].split())[:300]  # less Rust's backtrace
