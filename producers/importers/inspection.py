"""What a trace file holds, by the readers that would import it. Nothing is stored."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gputrail.producers.importers.content import Content
from gputrail.producers.importers.job import Job
from gputrail.producers.importers.loaded import Process
from gputrail.producers.importers.reading import load
from gputrail.schemas import native
from gputrail.schemas.errors import TraceFileError


@dataclass(frozen=True)
class Contents:
    is_cut_off: bool
    digest: str = ""
    span_ns: tuple[int, int] | None = None  # from its first event to its last
    # Both by the processes' numbers, and only for those that have events.
    processes: dict[int, Process] = field(default_factory=dict)
    events: dict[int, int] = field(default_factory=dict)


def inspect(path: Path, scratch: Path, progress: Callable[[float], None]) -> Contents:
    """Raises TraceFileError if it is damaged in some other way than being cut off."""
    job = Job(path, None, None, scratch, list, lambda _: False, [], progress)
    try:
        with (
            Content.of(path, progress) as content,
            tempfile.TemporaryFile(dir=scratch) as attributes,
        ):
            trace = native.Trace(attributes.fileno())
            try:
                loaded, digest = load(content, trace, job)
            except TraceFileError:
                if content.is_cut_off or not content.head:
                    return Contents(is_cut_off=True)
                raise
            events = {number: count for number, count in enumerate(trace.count_events()) if count}
            span_ns = trace.time_span()
    except OSError as error:
        raise TraceFileError(error.strerror or str(error)) from error
    if loaded.unreadable and not events and not loaded.is_cut_off:
        raise TraceFileError(f"none of its {loaded.unreadable:,} event(s) could be read")
    processes = {number: loaded.processes[number] for number in events}
    return Contents(loaded.is_cut_off, digest, span_ns, processes, events)
