"""Reads from the Delta log which files have brought new rows."""

import json
from dataclasses import dataclass
from urllib.parse import unquote

from gputrail.schemas.store.rows import RowKind
from gputrail.sinks.storage.backends.backend import Backend
from gputrail.sinks.storage.delta_log import commit_name


@dataclass(frozen=True)
class Arrivals:
    """Files of the store, up to a version of its table."""

    version: int
    files: dict[RowKind, list[str]]


def arrivals_since(backend: Backend, version: int) -> Arrivals | None:
    """Returns None if the log no longer has the commits after this version.

    A commit that removes a file is maintenance, and what it adds has been seen before.
    """
    files: dict[RowKind, list[str]] = {kind: [] for kind in RowKind}
    while True:
        try:
            lines = backend.read(commit_name(version + 1)).splitlines()
        except FileNotFoundError:
            return Arrivals(version, files) if backend.status(commit_name(version)) else None
        version += 1
        actions = [json.loads(line) for line in lines if line.strip()]
        if any("remove" in action for action in actions):
            continue
        for added in (action["add"] for action in actions if "add" in action):
            kind = added["partitionValues"].get("row_kind")
            if added["dataChange"] and kind in files:
                files[kind].append(str(backend.location / unquote(added["path"])))
