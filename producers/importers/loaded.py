"""A file whose events are all in a native Trace, and the messages that they become."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gputrail.producers.importers.job import Job
from gputrail.producers.importers.prefetch import made_ahead
from gputrail.producers.importers.versions import default_version, folder_of, name_of, stem_of
from gputrail.schemas import native
from gputrail.schemas.errors import TraceFileError
from gputrail.schemas.store import attributes
from gputrail.schemas.store.losses import Loss

DEFAULT_SERVICE = "imported"
_TYPICAL_SPANS_PER_MESSAGE = 4000
_MESSAGES_AHEAD = 16


@dataclass(frozen=True)
class Process:
    pid: int | None
    name: str | None
    rank: int | None
    # In gputrail's own export: the labels that it keeps, and the id that it had.
    labels: dict[str, str | None] | None = None
    exported_from: str | None = None
    device: int | None = None  # on which it ran the most kernels


@dataclass(frozen=True)
class Loaded:
    source: str
    processes: list[Process]  # by their numbers in the Trace
    host: str | None
    unreadable: int = 0
    is_cut_off: bool = False


def write_messages(trace: native.Trace, loaded: Loaded, digest: str, job: Job) -> Iterator[bytes]:
    counts = trace.count_events()
    if loaded.unreadable and not counts:
        raise TraceFileError(f"none of its {loaded.unreadable:,} event(s) could be read")
    rank = loaded.processes[0].rank if len(loaded.processes) == 1 else None
    service = version = None
    if job.captured:
        service, version = job.service, job.version
    elif any(process.labels is None for process in loaded.processes):
        service, version = _choose_labels(job, digest, rank)
        job.stored_as = f" as service {service!r}, version {version!r}"
    if job.was_known:
        job.notes.clear()
        return
    if loaded.unreadable:
        job.notes.append(f"{loaded.unreadable:,} event(s) could not be read, and are in `losses`")

    written = overflowed = 0
    for place, number in enumerate(number for number, count in enumerate(counts) if count):
        process = loaded.processes[number]
        is_relabelled = job.service is not None or job.version is not None
        if process.exported_from and not is_relabelled and job.is_stored(process.exported_from):
            job.was_known = True
            continue
        labels: dict[str, object] = {
            attributes.SOURCES: [loaded.source],
            attributes.SERVICE: service,
            attributes.VERSION: version,
            attributes.HOST: loaded.host,
            attributes.PID: process.pid,
            attributes.RANK: process.rank,
            attributes.EXECUTABLE: process.name,
            attributes.FILE: name_of(job.path),
            attributes.FILE_FOLDER: folder_of(job.path),
            attributes.FILE_CONTENT: digest,
        }
        if process.labels is not None:
            given = {attributes.SERVICE: job.service, attributes.VERSION: job.version}
            labels |= {key: given.get(key) or kept for key, kept in process.labels.items()}
        if job.captured:
            labels |= {**job.captured.labels, attributes.RANK: job.captured.ranks.get(number)}
        lost = losses(loaded.unreadable if place == 0 else 0, loaded.is_cut_off)
        capture = int(job.captured.capture_id, 16) if job.captured else 0
        job.processes[number] = begin_process(trace, number, digest, labels, lost, capture)
        for message in _messages(trace):
            written += 1
            job.progress(0.5 + 0.5 * min(written * _TYPICAL_SPANS_PER_MESSAGE / sum(counts), 0.99))
            yield message
        overflowed += trace.count_overflowed()
    if overflowed:
        job.notes.append(
            f"{overflowed:,} range(s) have the path (overflow), and so has what they launched: a "
            "process has room for 500,000 paths, of 2 KB each and 128 MB in all"
        )


def _messages(trace: native.Trace) -> Iterator[bytes]:
    """A thread writes the next ones while these are stored. Nothing else may use `trace`."""
    return made_ahead(trace.next_message, _MESSAGES_AHEAD, "encoder")


def losses(unreadable: int, is_cut_off: bool) -> dict[str, int]:
    lost = {Loss.UNREADABLE.reason: unreadable} if unreadable else {}
    return lost | ({Loss.CUT_OFF.reason: 0} if is_cut_off else {})


def begin_process(
    trace: native.Trace,
    number: int,
    digest: str,
    labels: dict[str, object],
    lost: dict[str, int],
    capture: int = 0,
) -> dict[str, object]:
    """Every id follows from the content and the labels, so the ledger knows a repeat."""
    named = [digest, labels[attributes.SERVICE], labels[attributes.VERSION], number]
    named += [capture, labels[attributes.RANK]] if capture else []
    identity = hashlib.sha256(json.dumps(named).encode()).digest()
    own = {attributes.FORMAT: native.MESSAGE_FORMAT, attributes.PROCESS: identity[:16].hex()}
    ids = int.from_bytes(identity[16:24]), int.from_bytes(identity[24:])
    trace.begin_process(number, own | labels, *ids, lost, capture)
    return own | labels


def _choose_labels(job: Job, digest: str, rank: int | None) -> tuple[str, str]:
    imported = job.imported()
    for file in imported:
        same_labels = job.service in (None, file.service) and job.version in (None, file.version)
        if file.content == digest and same_labels:
            job.was_known = True
            return file.service, file.version

    service = job.service or DEFAULT_SERVICE
    earlier = [file for file in imported if file.service == service]
    if job.version is None:
        version, taken = default_version(job.path, rank, earlier, job.beside)
        if taken:
            job.notes.append(f"version {taken!r} holds another file, so this one is kept apart")
        return service, version
    if any(
        file.version == job.version
        and stem_of(Path(file.name)) == stem_of(job.path)
        and rank in (None, file.rank)
        for file in earlier
    ):
        job.notes.append(
            f"version {job.version!r} already holds a file of this name, and totals now include "
            "both. If they are one recording, import it under a new --version"
        )
    return service, job.version
