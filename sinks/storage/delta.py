"""The store's Delta table: creating it, describing its files, and committing to it."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import CommitProperties, DeltaTable, PostCommitHookProperties, Schema, Transaction
from deltalake.exceptions import CommitFailedError, DeltaError
from deltalake.transaction import AddAction, RemoveAction

from gputrail.schemas.config.retention import NEW_STORE, Retention
from gputrail.schemas.errors import StoreError
from gputrail.schemas.store import tables
from gputrail.schemas.store.locations import Location
from gputrail.schemas.store.rows import STORE_FORMAT
from gputrail.sinks.storage import data_files, delta_log
from gputrail.sinks.storage.backends import backend_of, open_file
from gputrail.sinks.storage.data_files import DataFile
from gputrail.sinks.storage.delta_reader import (
    FORMAT_KEY,
    DeltaReader,
    has_log,
    log_errors,
    repair_and_find_log,
)
from gputrail.sinks.storage.positions import Positions
from gputrail.sinks.storage.staging import IN_THE_LOG, Staging, write_errors

_PROPERTY_PREFIX = "gputrail."
_CONFIGURATION = {
    FORMAT_KEY: str(STORE_FORMAT),
    "delta.dataSkippingStatsColumns": ",".join(IN_THE_LOG),  # or only the first 32 would count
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


class DeltaStore(DeltaReader):
    """A handle that also describes the files, and commits."""

    def _open(self) -> None:
        super()._open()
        self._positions = Positions(self._table, self.backend)
        self._listed: tuple[object, list[DataFile]] = None, []

    @classmethod
    def open_or_create(cls, folder: Location) -> Self:
        backend = backend_of(folder)
        if not repair_and_find_log(backend):
            with write_errors(folder), backend.opening_table():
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
                    if not has_log(backend):  # if it has, another worker was quicker
                        raise backend.as_os_error(error) from error
                delta_log.finish_commit(backend, 0)
        return cls(folder)

    def data_files(self) -> list[DataFile]:
        """Returns the committed files of every kind, oldest first."""
        if self._listed[0] != self._seen:
            with log_errors(self.backend):
                added = pa.table(self._table.get_add_actions(flatten=True))
            names = ["path", "size_bytes", "num_records", "partition.row_kind", "partition.day"]
            rows = added.select(names).to_pylist() if len(added) else []
            files = [DataFile.of(self.folder, row) for row in rows]
            self._listed = self._seen, sorted(files, key=lambda f: (f.arrived_ns, f.relative))
        return self._listed[1]

    def relative_paths(self) -> set[str]:
        with log_errors(self.backend):
            return {"/".join(unquote(uri).split("/")[-3:]) for uri in self._table.file_uris()}

    def read(self, file: str, columns: list[str]) -> pa.Table:
        with data_files.read_errors(file), open_file(file) as source:
            with pq.ParquetFile(source, page_checksum_verification=True) as parquet:
                rows = parquet.read(columns, use_threads=False)
            return data_files.conform(rows, pa.schema(map(tables.TABLE.field, columns)))

    def position(self, source: str) -> int | None:
        """Returns how far a source, such as a Kafka partition, is stored in this version."""
        with log_errors(self.backend):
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
        actions: list[AddAction | RemoveAction] = [
            *staging.finish(),
            *(_removal(file, staging.changes_data) for file in removing),
        ]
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
                    if not isinstance(error, CommitFailedError):
                        failures += 1
                    if failures == _MAX_FAILURES or time.monotonic() > deadline:
                        raise self.backend.as_os_error(error) from error
                    time.sleep(random.uniform(0, 0.05))
                    continue
                delta_log.finish_commit(self.backend, version)
            return True

    def retention(self) -> Retention:
        saved = self._table.metadata().configuration
        try:
            return Retention.of(
                {key.removeprefix(_PROPERTY_PREFIX): text for key, text in saved.items()}
            )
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
                        raise self.backend.as_os_error(error) from error
            changed = True
            self.refresh()
        return changed

    def has_unknown_columns(self) -> bool:
        """Whether a later release has added columns, which rows that we rewrite would lose."""
        return any(field.name not in tables.TABLE.names for field in self._table.schema().fields)

    def _add_new_columns(self) -> None:
        """Adds the columns that an earlier release's table lacks. Other tools would drop them."""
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


def _as_properties(retention: Mapping[str, str]) -> dict[str, str]:
    return {_PROPERTY_PREFIX + name: text for name, text in retention.items()}


def _removal(file: DataFile, changes_data: bool) -> RemoveAction:
    return RemoveAction(file.relative, changes_data, time.time_ns() // 1_000_000, file.size_bytes)
