"""The store's Delta table: opening it, listing its files, and committing to it."""

import random
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import CommitProperties, DeltaTable, PostCommitHookProperties, Schema, Transaction
from deltalake.exceptions import CommitFailedError, DeltaError
from deltalake.transaction import AddAction, RemoveAction

from gputrail.schemas.config.retention import NEW_STORE, Retention
from gputrail.schemas.errors import SettingsError, StoreError, StoreNotFound, store_error
from gputrail.schemas.store import tables
from gputrail.schemas.store.locations import Location, S3Path
from gputrail.schemas.store.tables import RowKind
from gputrail.sinks.storage import data_files, delta_log, torn_log
from gputrail.sinks.storage.backends import backend_of, open_file
from gputrail.sinks.storage.backends.backend import LOG, Backend
from gputrail.sinks.storage.data_files import DataFile
from gputrail.sinks.storage.positions import Positions
from gputrail.sinks.storage.staging import Staging, write_errors

_OURS = "gputrail."
_FORMAT_KEY = "gputrail.format"
_CONFIGURATION = {
    _FORMAT_KEY: str(tables.STORE_FORMAT),
    # A commit's time grows with the length of the log, and a checkpoint's with the files removed.
    "delta.checkpointInterval": "50",
    "delta.logRetentionDuration": f"interval {delta_log.KEPT_SECONDS // 60} minutes",
    "delta.deletedFileRetentionDuration": "interval 1 hours",
    # delta-rs would clean the log before its new checkpoint is on disk.
    "delta.enableExpiredLogCleanup": "false",
}
_NO_RETRIES = CommitProperties(max_commit_retries=0)
_NO_CLEANUP = PostCommitHookProperties(cleanup_expired_logs=False)
_COMMIT_SECONDS = 60
_MAX_FAILURES = 3


@dataclass(frozen=True)
class Advance:
    """How a commit moves one source's position."""

    began: int | None
    reached: int


def store_exists(folder: Location) -> bool:
    try:
        return _has_log(backend_of(folder))
    except (OSError, SettingsError):
        return True  # opening it will say what is wrong


def _has_log(backend: Backend) -> bool:
    return any(name.endswith((".json", ".parquet")) for name in backend.names(LOG))


def _is_there(backend: Backend) -> bool:
    if isinstance(backend.location, Path):
        torn_log.repair(backend.location)
    with _read_errors(backend.location):
        return _has_log(backend)


class DeltaStore:
    def __init__(self, folder: Location) -> None:
        self.folder, self.backend = folder, backend_of(folder)
        if not _is_there(self.backend):
            raise StoreNotFound(
                f"there is no store at {folder}. Record something first (try `gputrail demo`), "
                "or name the store with --store or GPUTRAIL_STORE."
            )
        with _read_errors(self.folder):
            self._open()
            self._seen = self.version, self.backend.status(delta_log.commit_name(self.version))
        self._listed: tuple[object, list[DataFile]] = None, []
        self._check_format()

    @classmethod
    def open_or_create(cls, folder: Location) -> Self:
        backend = backend_of(folder)
        if not _is_there(backend):
            with write_errors(folder), _opening(folder):
                backend.prepare()
                try:
                    DeltaTable.create(
                        str(folder),
                        tables.TABLE,
                        partition_by=tables.PARTITIONS.names,
                        configuration=_CONFIGURATION | _as_properties(NEW_STORE),
                        storage_options=backend.delta_options(),
                        commit_properties=_NO_RETRIES,
                        raise_if_key_not_exists=False,
                    )
                except (DeltaError, OSError) as error:
                    if not _has_log(backend):  # if it has, another worker was quicker
                        raise _os_error(error, folder) from error
                delta_log.finish_commit(backend, 0)
        return cls(folder)

    def _open(self) -> None:
        with _opening(self.folder):
            self._table = DeltaTable(str(self.folder), storage_options=self.backend.delta_options())
        self._positions = Positions(self._table, self.backend)

    @property
    def id(self) -> str:
        return str(self._table.metadata().id)

    @property
    def created_ns(self) -> int:
        return (self._table.metadata().created_time or 0) * 10**6

    @property
    def version(self) -> int:
        return self._table.version()

    def refresh(self) -> None:
        """See the commits that were made since. Nothing else here changes what is seen."""
        with _read_errors(self.folder):
            version, status = self._seen
            if self.backend.status(delta_log.commit_name(version)) == status:
                self._table.update_incremental()
                if self.version == version:
                    return
            else:  # it was made anew, or its log was cleaned up to there
                self._open()
            self._check_format()
            self._seen = self.version, self.backend.status(delta_log.commit_name(self.version))

    def files(self, kind: RowKind) -> list[str]:
        """The log's own list, oldest first. The folder also holds files that are not committed."""
        with _read_errors(self.folder):
            return sorted(
                self._table.file_uris(file_pruning_predicate=[("row_kind", "=", kind.value)])
            )

    def data_files(self) -> list[DataFile]:
        """Of every kind, with what is known of each, oldest first."""
        if self._listed[0] != self._seen:
            with _read_errors(self.folder):
                added = pa.table(self._table.get_add_actions(flatten=True))
            names = ["path", "size_bytes", "num_records", "partition.row_kind", "partition.day"]
            rows = added.select(names).to_pylist() if len(added) else []
            files = [DataFile.of(self.folder, row) for row in rows]
            self._listed = self._seen, sorted(files, key=lambda f: (f.arrived_ns, f.relative))
        return self._listed[1]

    def relative_paths(self) -> set[str]:
        with _read_errors(self.folder):
            return {"/".join(unquote(uri).split("/")[-3:]) for uri in self._table.file_uris()}

    def read(self, file: str, columns: list[str]) -> pa.Table:
        with data_files.read_errors(file), open_file(file) as source:
            with pq.ParquetFile(source, page_checksum_verification=True) as parquet:
                rows = parquet.read(columns, use_threads=False)
            return data_files.conform(rows, pa.schema(map(tables.TABLE.field, columns)))

    def position(self, source: str) -> int | None:
        with _read_errors(self.folder):
            return self._positions.of(source)

    def commit(
        self,
        staging: Staging,
        advances: Mapping[str, Advance],
        still_new: Callable[[], bool],
        removing: Sequence[DataFile] = (),
    ) -> bool:
        """Add and remove files and move positions, as one step that is durable when this returns.

        False means that the work was overtaken and must be read again: a position is not where it
        began, a file is gone already, or `still_new` says no. That is also the answer after a
        commit that reported an error and yet happened: reading again finds only duplicates.
        """
        if not staging.is_intact():
            return False
        actions: list[AddAction | RemoveAction] = [*staging.finish(), *map(_removal, removing)]
        if not actions and not advances:
            return True
        # With no retries of its own, delta-rs fails if anyone has committed since our refresh. So
        # each commit is checked against the very version that it follows.
        properties = CommitProperties(
            app_transactions=[Transaction(key, moved.reached) for key, moved in advances.items()],
            max_commit_retries=0,
            custom_metadata={delta_log.ACTIONS_KEY: len(actions) + len(advances)},
        )
        with write_errors(self.folder):
            self.backend.check_commits()
        self._add_new_columns()
        deadline = time.monotonic() + _COMMIT_SECONDS
        failures = 0
        while True:
            self.refresh()
            with write_errors(self.folder):  # we are about to rely on it, whoever made it
                delta_log.sync_commit(self.backend, self.version)
            fenced = any(self.position(key) != moved.began for key, moved in advances.items())
            gone = removing and {file.relative for file in removing} - self.relative_paths()
            if fenced or gone or not staging.is_intact() or not still_new():
                return False
            staging.offered = True
            version = self.version + 1
            with write_errors(self.folder):
                try:
                    self._table.create_write_transaction(
                        actions,
                        "append",
                        self._table.schema(),
                        partition_by=tables.PARTITIONS.names,
                        commit_properties=properties,
                        post_commithook_properties=_NO_CLEANUP,
                    )
                except (DeltaError, OSError) as error:
                    failures += not isinstance(error, CommitFailedError)
                    if failures == _MAX_FAILURES or time.monotonic() > deadline:
                        raise _os_error(error, self.folder) from error
                    time.sleep(random.uniform(0, 0.05))
                    continue
                delta_log.finish_commit(self.backend, version)
            return True

    def retention(self) -> Retention:
        saved = self._table.metadata().configuration
        try:
            return Retention.of({key.removeprefix(_OURS): text for key, text in saved.items()})
        except ValueError as error:
            raise StoreError(
                f"the retention that is saved in {self.folder} cannot be used: {error}. Set it "
                "with `gputrail maintain`."
            ) from None

    def save_retention(self, given: Mapping[str, str]) -> bool:
        """Saves these settings as table properties, and returns whether any of them changed."""
        wanted = _as_properties(given)
        deadline, changed = time.monotonic() + _COMMIT_SECONDS, False
        while not wanted.items() <= self._table.metadata().configuration.items():
            with write_errors(self.folder):
                try:
                    self.backend.check_commits()
                    delta_log.sync_commit(self.backend, self.version)
                    self._table.alter.set_table_properties(
                        wanted, raise_if_not_exists=False, commit_properties=_NO_RETRIES
                    )
                    delta_log.finish_commit(self.backend, self.version)
                except (DeltaError, OSError) as error:
                    if not isinstance(error, CommitFailedError) or time.monotonic() > deadline:
                        raise _os_error(error, self.folder) from error
            changed = True
            self.refresh()
        return changed

    def has_unknown_columns(self) -> bool:
        """Whether a later release has added columns, which rows that we rewrite would lose."""
        return any(field.name not in tables.TABLE.names for field in self._table.schema().fields)

    def _add_new_columns(self) -> None:
        """To an earlier release's store. Other Delta tools drop what its schema does not name."""
        known = {field.name for field in self._table.schema().fields}
        if missing := [field for field in tables.TABLE if field.name not in known]:
            # Most likely another worker was quicker. If not, the next commit tries again.
            with suppress(DeltaError, OSError):
                self._table.alter.add_columns(
                    Schema.from_arrow(pa.schema(missing)).fields,
                    commit_properties=_NO_RETRIES,
                    post_commithook_properties=_NO_CLEANUP,
                )
                delta_log.finish_commit(self.backend, self.version)

    def _check_format(self) -> None:
        version = self._table.metadata().configuration.get(_FORMAT_KEY, "")
        if not version.isdecimal():
            raise StoreError(
                f"{self.folder} is a Delta table, but not a gputrail store. Choose another folder "
                "with --store or GPUTRAIL_STORE."
            )
        if int(version) != tables.STORE_FORMAT:
            is_newer = int(version) > tables.STORE_FORMAT
            fix = "Upgrade gputrail" if is_newer else "No release wrote it, so start a new store"
            raise StoreError(
                f"the store at {self.folder} has format {version}, but this gputrail reads format "
                f"{tables.STORE_FORMAT}. {fix}; nothing was changed."
            )


def _opening(folder: Location) -> AbstractContextManager[None]:
    if not isinstance(folder, S3Path):
        return nullcontext()
    from gputrail.sinks.storage.backends.s3_environment import without_unrelated_variables

    return without_unrelated_variables()


@contextmanager
def _read_errors(folder: Location) -> Iterator[None]:
    try:
        yield
    except (DeltaError, OSError) as error:
        fix = "Check its permissions. If its _delta_log is damaged, restore that from a backup."
        if isinstance(folder, S3Path):
            fix = "Check the server, and the AWS_ variables."
        cause = _os_error(error, folder)
        message = f"cannot read the store at {folder} ({cause.strerror or cause}). {fix}"
        raise store_error(cause, message) from error


def _as_properties(retention: Mapping[str, str]) -> dict[str, str]:
    return {_OURS + name: text for name, text in retention.items()}


def _removal(file: DataFile) -> RemoveAction:
    return RemoveAction(file.relative, True, time.time_ns() // 1_000_000, file.size_bytes)


def _os_error(error: Exception, folder: Location) -> OSError:
    """In one line. On S3, its type says whether the server refused."""
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    if not isinstance(folder, S3Path):
        return OSError(_one_line(text))
    if isinstance(error, OSError) and error.errno:  # the bucket has explained it already
        return type(error)(error.errno, error.strerror)
    from gputrail.sinks.storage.backends.s3_client import os_error

    return os_error(text, _one_line(text.partition("<")[0]))


def _one_line(text: str) -> str:
    return " ".join(re.split(r"\s+0: ", text)[0].split())[:300]  # less Rust's backtrace
