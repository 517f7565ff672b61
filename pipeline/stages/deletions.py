"""What users have deleted. The store remembers it, so that batches which come later stay out."""

import json
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa

from gputrail.schemas.store import attributes, tables
from gputrail.schemas.store.rows import RowKind
from gputrail.sinks.storage.data_files import DataFile, Layout
from gputrail.sinks.storage.delta import DeltaStore

PROCESS, LAUNCH = "process", "launch"


class Target(NamedTuple):
    """A process or a launch. With a service and version, only a process's rows that have those."""

    kind: str
    name: str
    service: str | None = None
    version: str | None = None


def rows_of(targets: Iterable[Target], now_ns: int) -> pa.Table:
    rows = [target._asdict() | {"arrived_ns": now_ns} for target in targets]
    return pa.Table.from_pylist(rows, tables.DELETED)


def targets_in(file: DataFile) -> dict[Target, int]:
    """Reads a file's targets, each with the time of its latest deletion."""
    rows = (row for group in file.row_groups() for row in group.to_pylist())
    return {
        Target(*(row[name] for name in Target._fields)): row["arrived_ns"]
        for row in sorted(rows, key=lambda row: row["arrived_ns"])
    }


def unfinished(files: Iterable[DataFile]) -> list[DataFile]:
    """The deletions whose rows have not all gone yet."""
    return [file for file in files if file.layout is Layout.PENDING]


@lru_cache(maxsize=256)
def _sender_of(resource_json: str) -> tuple[str, bool]:
    """Returns the sender's launch, and whether it is a recorder. Raw copies have no sequence."""
    resource = json.loads(resource_json)
    return str(resource.get(attributes.LAUNCH)), attributes.FORMAT in resource


class Deletions:
    def __init__(self) -> None:
        self._files: list[str] = []
        self._under_way: set[Target] = set()
        self.times_ns: dict[Target, int] = {}

    def catch_up(self, store: DeltaStore) -> None:
        if (names := store.files(RowKind.DELETED)) == self._files:
            return
        files = [file for file in store.data_files() if file.kind == RowKind.DELETED]
        times_ns: dict[Target, int] = {}
        under_way: set[Target] = set()
        for file in files:
            for target, at_ns in targets_in(file).items():
                times_ns[target] = max(at_ns, times_ns.get(target, 0))
                if file.layout is Layout.PENDING:
                    under_way.add(target)
        self._files, self._under_way, self.times_ns = names, under_way, times_ns

    def screen(self, batch: dict[str, Any], *, is_import: bool) -> dict[str, Any] | None:
        """Returns the batch as it is to be stored, or None if it must stay out.

        A recorder's later batches would show a gap, so they stay out for good. Another sender has
        no end to its process, so only its spans from before the deletion do. An import brings back
        what was deleted, under digests that the ledger does not know yet.
        """
        if not self.times_ns:
            return batch
        launch, is_recorder = _sender_of(batch["resource"])
        own = (
            Target(PROCESS, batch["process"]),
            Target(PROCESS, batch["process"], batch["service"], batch["version"]),
            Target(LAUNCH, launch),
        )
        deleted_ns = max(self.times_ns.get(target, 0) for target in own)
        if not deleted_ns:
            return batch
        if not self._under_way.isdisjoint(own):
            return None
        if batch.get("sequence") is not None:
            return batch if is_import else None
        if is_import:
            return batch | {"digest": f"{batch['digest']}-{deleted_ns}"}
        return batch if not is_recorder and (batch["last_ns"] or 0) > deleted_ns else None
