"""Which files brought new rows, as the Delta log tells it."""

import json
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from gputrail.schemas.tables import RowKind


@dataclass(frozen=True)
class Arrivals:
    version: int
    files: dict[RowKind, list[str]]


def arrivals_since(folder: Path, version: int) -> Arrivals | None:
    """None if the log no longer has the commits after this one.

    A commit that removes a file is maintenance, and what it adds has been seen before.
    """
    files: dict[RowKind, list[str]] = {kind: [] for kind in RowKind}
    while True:
        try:
            lines = _commit(folder, version + 1).read_bytes().splitlines()
        except FileNotFoundError:
            return Arrivals(version, files) if _commit(folder, version).exists() else None
        version += 1
        actions = [json.loads(line) for line in lines if line.strip()]
        if any("remove" in action for action in actions):
            continue
        for added in (action["add"] for action in actions if "add" in action):
            kind = added["partitionValues"].get("row_kind")
            if added["dataChange"] and kind in files:
                files[kind].append(str(folder / unquote(added["path"])))


def _commit(folder: Path, version: int) -> Path:
    return folder / "_delta_log" / f"{version:020}.json"
