"""One file's import: what was asked for, and what there is to tell."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gputrail.producers.importers.versions import Imported


@dataclass(frozen=True)
class Captured:
    """What a capture knows of one of its files."""

    capture_id: str
    labels: Mapping[str, object]  # more for its processes
    ranks: Mapping[int, int]  # by the processes' numbers in the file


@dataclass
class Job:
    path: Path
    service: str | None
    version: str | None
    scratch: Path  # a folder for temporary files, which may be as large as the trace
    imported: Callable[[], list[Imported]]  # the files that the store has now
    is_stored: Callable[[str], bool]  # whether it has this process
    beside: list[Path]  # all the files of this command
    progress: Callable[[float], None]
    captured: Captured | None = None
    earlier_messages: Callable[[], set[bytes]] = set  # the digests of those that the store has had

    notes: list[str] = field(default_factory=list)
    stored_as: str = ""
    was_known: bool = False
    processes: dict[int, dict[str, object]] = field(default_factory=dict)  # each one's resource
