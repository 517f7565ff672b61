"""Messages that were too new for the worker that met them, and that this one can read."""

import re
import threading
from collections.abc import Iterator

import pyarrow as pa

from gputrail.pipeline.single_commit import SingleCommitSource
from gputrail.pipeline.source import Message
from gputrail.pipeline.worker import Worker
from gputrail.schemas import native
from gputrail.schemas.store.losses import Loss
from gputrail.sinks.storage.data_files import DataFile
from gputrail.sinks.storage.delta import DeltaStore

_FORMAT = re.compile(r"it has format (\d+);")


def readable(rejects: pa.Table) -> pa.Array:
    """Which of these rows are of such messages."""

    def is_readable(reason: str, detail: str | None) -> bool:
        found = _FORMAT.match(detail or "") if reason == Loss.NEWER_FORMAT.reason else None
        return found is not None and int(found[1]) <= native.MESSAGE_FORMAT

    flags = map(is_readable, rejects["reason"].to_pylist(), rejects["detail"].to_pylist())
    return pa.array(list(flags), pa.bool_())


def _messages_in(file: DataFile) -> Iterator[Message]:
    for rows in file.row_groups():
        for row in rows.filter(readable(rows)).to_pylist():
            # Under its old origin, a second rejection would be dropped as a duplicate.
            yield Message(f"{row['origin']} (replayed)", row["payload"])


def replay(store: DeltaStore, file: DataFile) -> int:
    """Store them, and count them. The ledger makes a second time harmless."""
    worker = Worker(store, SingleCommitSource(lambda: _messages_in(file)), 0)
    worker.catch_up(threading.Event())
    return worker.ingested.batches
