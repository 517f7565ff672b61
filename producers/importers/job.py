"""One file's import: what was asked for, and what there is to tell."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

_SUFFIXES = re.compile(
    r"(\.(gz|zst|zstd|json|jsonl|sqlite|sqlite3|db|nsys-rep|qdrep|trace|pt))+$", re.I
)
_RANK = re.compile(r"[-_.]*rank[-_]?\d+", re.I)


@dataclass
class Job:
    path: Path
    service: str | None
    version: str | None
    scratch: Path  # a folder for temporary files, which may be as large as the trace
    is_stored: Callable[[str], bool]  # whether the store has this process
    progress: Callable[[float], None]

    notes: list[str] = field(default_factory=list)
    stored_as: str = ""
    was_known: bool = False

    def default_version(self, has_rank: bool) -> str:
        """The file's name. The ranks of one job must share a version, so theirs leave out the rank
        or, if their names differ in other ways, take their folder's."""
        stem = _SUFFIXES.sub("", self.path.name) or self.path.name
        if not has_rank:
            return stem
        without_rank = _RANK.sub("", stem).strip("-_.")
        # As PyTorch's handler and the serving engines name them: a worker, and a time.
        named_by_worker = re.search(r"\d{10}|TP-\d", stem) or not without_rank
        return (self.path.absolute().parent.name or stem) if named_by_worker else without_rank
