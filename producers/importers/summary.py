"""Reads a trace file as an import would, and says what it holds. Nothing is stored."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gputrail.producers.importers.formats import load
from gputrail.producers.importers.import_task import ImportTask
from gputrail.producers.importers.loaded_trace import Process
from gputrail.producers.importers.trace_file import TraceFile
from gputrail.schemas import native
from gputrail.schemas.errors import TraceFileError


@dataclass(frozen=True)
class TraceSummary:
    is_cut_off: bool
    digest: str = ""
    time_range_ns: tuple[int, int] | None = None  # from its first event to its last
    # Both are keyed by the process's number, and leave out processes that have no events.
    processes: dict[int, Process] = field(default_factory=dict)
    events: dict[int, int] = field(default_factory=dict)


def summarize(path: Path, scratch: Path, progress: Callable[[float], None]) -> TraceSummary:
    """Raises TraceFileError if the file is damaged in some other way than being cut off."""
    try:
        with path.open("rb") as opened, tempfile.TemporaryFile(dir=scratch) as attributes:
            file, trace = TraceFile(opened, progress), native.Trace(attributes.fileno())
            try:
                loaded = load(file, trace, ImportTask(path, None, None, scratch, [], progress))
            except TraceFileError:
                if file.is_cut_off or not file.head_text:
                    return TraceSummary(is_cut_off=True)
                raise
            events = {number: count for number, count in enumerate(trace.count_events()) if count}
            time_range_ns = trace.time_span()
    except OSError as error:
        raise TraceFileError(error.strerror or str(error)) from error
    if loaded.unreadable and not events and not loaded.is_cut_off:
        raise TraceFileError(f"none of its {loaded.unreadable:,} event(s) could be read")
    processes = {number: loaded.processes[number] for number in events}
    return TraceSummary(loaded.is_cut_off, loaded.digest, time_range_ns, processes, events)
