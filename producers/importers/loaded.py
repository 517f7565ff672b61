"""A file whose events are all in a native Trace, and the messages that they become."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass

from gputrail import _native
from gputrail.producers.importers.job import Job
from gputrail.schemas import attributes
from gputrail.schemas.losses import Loss

DEFAULT_SERVICE = "imported"
_TYPICAL_SPANS_PER_MESSAGE = 4000


@dataclass(frozen=True)
class Process:
    pid: int | None
    name: str | None
    rank: int | None
    # In gputrail's own export: the labels that it keeps, and the id that it had.
    labels: dict[str, str | None] | None = None
    exported_from: str | None = None


@dataclass(frozen=True)
class Loaded:
    source: str
    processes: list[Process]  # by their numbers in the Trace
    host: str | None
    unreadable: int = 0
    is_cut_off: bool = False


def write_messages(trace: _native.Trace, loaded: Loaded, digest: str, job: Job) -> Iterator[bytes]:
    """Every id follows from the content and the labels that were given, so that the same file gives
    the same processes again, under whatever name."""
    counts = trace.count_events()
    is_one_rank = len(loaded.processes) == 1 and loaded.processes[0].rank is not None
    service = job.service or DEFAULT_SERVICE
    version = job.version or job.default_version(is_one_rank)
    job.stored_as = f" as service {service!r}, version {version!r}"
    lost = {Loss.UNREADABLE.reason: loaded.unreadable} if loaded.unreadable else {}
    if loaded.unreadable:
        job.notes.append(f"{loaded.unreadable:,} event(s) could not be read, and are in `losses`")

    written = 0
    for place, number in enumerate(number for number, count in enumerate(counts) if count):
        process = loaded.processes[number]
        identity = hashlib.sha256(
            json.dumps([digest, job.service, job.version, number]).encode()
        ).digest()
        is_relabelled = job.service is not None or job.version is not None
        if job.is_stored(identity[:16].hex()) or (
            process.exported_from and not is_relabelled and job.is_stored(process.exported_from)
        ):
            job.was_known = True
            continue
        labels: dict[str, object] = {
            attributes.FORMAT: _native.MESSAGE_FORMAT,
            attributes.PROCESS: identity[:16].hex(),
            attributes.SOURCES: [loaded.source],
            attributes.SERVICE: service,
            attributes.VERSION: version,
            attributes.HOST: loaded.host,
            attributes.PID: process.pid,
            attributes.RANK: process.rank,
            attributes.EXECUTABLE: process.name,
            attributes.FILE: job.path.name,
        }
        if process.labels is not None:
            given = {attributes.SERVICE: job.service, attributes.VERSION: job.version}
            labels |= {key: given.get(key) or kept for key, kept in process.labels.items()}
            job.stored_as = ""
        own_losses = (lost if place == 0 else {}) | (
            {Loss.CUT_OFF.reason: 0} if loaded.is_cut_off else {}
        )
        trace.begin_process(
            number,
            labels,
            int.from_bytes(identity[16:24]),
            int.from_bytes(identity[24:]),
            own_losses,
        )
        while message := trace.next_message():
            written += 1
            job.progress(0.5 + 0.5 * min(written * _TYPICAL_SPANS_PER_MESSAGE / sum(counts), 0.99))
            yield message
