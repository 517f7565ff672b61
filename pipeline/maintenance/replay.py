"""Stores the messages that were too new for the worker that met them, once they can be read."""

import threading
from collections.abc import Iterator

import pyarrow as pa

from gputrail.pipeline.single_commit import SingleCommitSource
from gputrail.pipeline.source import Message
from gputrail.pipeline.stages.decode import is_too_new
from gputrail.pipeline.worker import Worker
from gputrail.schemas.store.losses import Loss
from gputrail.sinks.storage.data_files import DataFile
from gputrail.sinks.storage.delta import DeltaStore


def readable(rejects: pa.Table) -> pa.Array:
    """Flags the rows whose messages were too new when they came, and are not now."""
    flags = [
        reason == Loss.NEWER_FORMAT.reason and not is_too_new(payload.as_py())
        for reason, payload in zip(rejects["reason"].to_pylist(), rejects["payload"], strict=True)
    ]
    return pa.array(flags, pa.bool_())


def has_readable(file: DataFile) -> bool:
    reasons = (rows["reason"].to_pylist() for rows in file.row_groups(columns=["reason"]))
    if not any(Loss.NEWER_FORMAT.reason in some for some in reasons):
        return False  # without reading the payloads, which may be large
    return any(readable(rows).true_count for rows in file.row_groups())


def _messages_in(file: DataFile) -> Iterator[Message]:
    for rows in file.row_groups():
        for row in rows.filter(readable(rows)).to_pylist():
            # Under its old origin, a second rejection would be dropped as a duplicate.
            yield Message(f"{row['origin']} (replayed)", row["payload"])


def replay(store: DeltaStore, file: DataFile) -> int:
    """Stores a file's readable messages and counts them. The ledger makes a repeat harmless."""
    worker = Worker(store, SingleCommitSource(lambda: _messages_in(file)), 0)
    worker.catch_up(threading.Event())
    return worker.ingested.batches
