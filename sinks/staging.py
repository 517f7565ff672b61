"""The Parquet files of one commit, written and synced before the log hears of them."""

import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake.transaction import AddAction

from gputrail.schemas.errors import StoreError
from gputrail.schemas.tables import RowKind

# Times and counters are stored as differences; the other columns have few distinct values, and get
# dictionaries. BYTE_STREAM_SPLIT would suit durations, but not all readers take it on integers.
_AS_DIFFERENCES = {
    *("start_ns", "duration_ns", "self_ns", "step", "trace_id_low", "span_id", "parent_span_id"),
    "correlation_id",
}

# Statistics take time to write, so only the columns that let a query skip data have them.
_WITH_STATISTICS = {"start_ns", "window_ns", "trace_id_low", "step"}

# A reader pays for each row group, so small tables, as the ledger's are, wait to share one.
_ROW_GROUP_BYTES = 2 << 20


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"cannot write to the store at {folder} ({error}). Free space or fix its permissions, "
            "or choose another with --store or GPUTRAIL_STORE; no batch was lost."
        ) from error


class _File:
    def __init__(self, folder: Path, partition: dict[str, str], schema: pa.Schema) -> None:
        self.partition = partition
        name = f"{time.time_ns()}-{uuid.uuid4().hex[:12]}.parquet"  # sorts by arrival
        self.relative = Path(*(f"{key}={value}" for key, value in partition.items()), name)
        self.path = folder / self.relative
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.rows = 0
        self._waiting: list[pa.Table] = []
        self._waiting_bytes = 0
        names = set(schema.names)
        encoded = dict.fromkeys(_AS_DIFFERENCES & names, "DELTA_BINARY_PACKED")
        self.writer = pq.ParquetWriter(
            pa.OSFile(os.fsencode(self.path), "wb"),
            schema,
            compression="zstd",
            compression_level=1,
            use_dictionary=[name for name in schema.names if name not in encoded],
            column_encoding=encoded,
            write_statistics=sorted(_WITH_STATISTICS & names),
            write_batch_size=16384,
            store_schema=False,  # so that a dictionary column reads back as plain text
        )

    def add(self, rows: pa.Table) -> None:
        self.rows += len(rows)
        self._waiting.append(rows)
        self._waiting_bytes += rows.get_total_buffer_size()
        if self._waiting_bytes >= _ROW_GROUP_BYTES:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if waiting:
            self.writer.write_table(pa.concat_tables(waiting))

    def close(self) -> None:
        self.writer.close()
        self.writer.where.close()


class Staging:
    """A file for each kind of row. On leaving, files that the log was never offered are deleted."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[RowKind, _File] = {}
        self.offered = False

    def write(self, kind: RowKind, rows: pa.Table) -> None:
        if len(rows) == 0:
            return
        with write_errors(self._folder):
            if kind not in self._files:
                partition = {"row_kind": kind.value, "day": datetime.now(UTC).date().isoformat()}
                self._files[kind] = _File(self._folder, partition, rows.schema)
            self._files[kind].add(rows)

    def finish(self) -> list[AddAction]:
        """Close the files and put them safely on disk."""
        actions = []
        with write_errors(self._folder):
            for file in self._files.values():
                file.flush()
                file.close()
                for path in [file.relative, *file.relative.parents]:
                    sync(self._folder / path)
                status = file.path.stat()
                actions.append(
                    AddAction(
                        file.relative.as_posix(),
                        status.st_size,
                        file.partition,
                        status.st_mtime_ns // 1_000_000,
                        data_change=True,
                        stats=json.dumps({"numRecords": file.rows}),
                    )
                )
        return actions

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files.values():
            with suppress(OSError, pa.ArrowException):
                file.close()
            if not self.offered:
                with suppress(OSError):
                    file.path.unlink()
