"""The import of one file: what was asked for, what the store has already, and what came of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gputrail.producers.importers.version_labels import ImportedFile

CUT_OFF_NOTE = "it is cut off; its whole events were taken"


@dataclass(frozen=True)
class CaptureLabels:
    """What a topology's capture knows about one of its files."""

    capture_id: str
    labels: Mapping[str, object]  # added to each of the file's processes
    ranks: Mapping[int, int]  # by the processes' numbers in the file


@dataclass
class ImportTask:
    path: Path
    service: str | None
    version: str | None
    scratch: Path  # a folder for temporary files, which may be as large as the trace
    all_paths: list[Path]  # every file of this command
    progress: Callable[[float], None]
    capture: CaptureLabels | None = None

    # These ask the store, for its imported files, for a process's id and for its messages' digests.
    stored_files: Callable[[], list[ImportedFile]] = list
    has_process: Callable[[str], bool] = lambda _: False
    stored_digests: Callable[[], set[bytes]] = set

    # The importer fills these in.
    notes: list[str] = field(default_factory=list)  # warnings for the user
    stored_as: str = ""
    holds: str = ""  # what it has in place of events, such as "rank 3's collectives"
    is_duplicate: bool = False
    processes: dict[int, dict[str, object]] = field(default_factory=dict)  # each one's resource
