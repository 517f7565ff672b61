"""Tells a trace file's format from its content, and gives its events as OTLP messages."""

import hashlib
import io
import json
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from gputrail.producers.importers.chrome import exported
from gputrail.producers.importers.chrome import reader as chrome
from gputrail.producers.importers.content import Content
from gputrail.producers.importers.job import Job
from gputrail.producers.importers.loaded import Loaded, losses, write_messages
from gputrail.producers.importers.nsight import reader as nsight
from gputrail.producers.importers.otlp import reader as otlp
from gputrail.producers.importers.versions import name_of, stem_of
from gputrail.schemas import native
from gputrail.schemas.errors import NotATrace, TraceFileError
from gputrail.schemas.store import attributes

_FORMATS = "PyTorch's or Chrome's JSON, Nsight Systems' SQLite or report, or OTLP"
_CUT_OFF = "it is cut off; its whole events were taken"


def read_messages(job: Job) -> Iterator[bytes]:
    """Raises TraceFileError, perhaps after some messages."""
    try:
        with Content.of(job.path, lambda share: job.progress(share / 2)) as content:
            yield from _by_format(content, job)
    except OSError as error:
        where = "" if error.filename == str(job.path) else f" (it needs room in {job.scratch})"
        raise TraceFileError(f"{error.strerror or error}{where}") from error


def _by_format(content: Content, job: Job) -> Iterator[bytes]:
    head = content.head
    if not head.strip():
        was_a_trace = stem_of(job.path) != job.path.name  # and in a folder, a rank would be missing
        raise (TraceFileError if was_a_trace else NotATrace)("it is empty")
    if head.startswith(b"version https://git-lfs"):
        raise TraceFileError("it is a pointer of Git LFS; run `git lfs pull`")
    if head.startswith(b"PK\3\4") or head[257:262] == b"ustar":
        raise NotATrace("it is an archive; unpack it, and import the folder")

    if otlp.looks_like_json(head) or otlp.looks_like_protobuf(head):
        yield from _otlp_messages(content, job)
        return
    with tempfile.TemporaryFile(dir=job.scratch) as scratch:
        trace = native.Trace(scratch.fileno())
        loaded, digest = load(content, trace, job)
        yield from write_messages(trace, loaded, digest, job)


def load(content: Content, trace: native.Trace, job: Job) -> tuple[Loaded, str]:
    """Any format but OTLP. Returns the content's digest too."""
    if content.head.startswith((nsight.SQLITE_MAGIC, nsight.REPORT_MAGIC)):
        with tempfile.TemporaryDirectory(prefix=".import-", dir=job.scratch) as folder:
            loaded = nsight.load(
                _as_plain_file(content, job, Path(folder)), Path(folder), trace, job
            )
    elif content.head.lstrip().startswith((b"{", b"[")):
        loaded = chrome.load(content, trace, job)
    else:
        raise NotATrace(f"it is none of {_FORMATS}")
    digest = content.digest()
    if loaded.is_cut_off or content.is_cut_off:
        loaded = replace(loaded, is_cut_off=True)
        job.notes.append(_CUT_OFF)
    return loaded, digest


def _otlp_messages(content: Content, job: Job) -> Iterator[bytes]:
    read = otlp.read_json if otlp.looks_like_json(content.head) else otlp.read_protobuf
    given = {attributes.SERVICE: job.service, attributes.VERSION: job.version}
    labels = {key: value for key, value in given.items() if value is not None}
    is_stored = partial(exported.is_stored, job)
    skipped = yield from read(
        io.BufferedReader(content), labels, job.notes.append, is_stored, job.earlier_messages()
    )
    if content.is_cut_off and not skipped.cut_off:
        job.notes.append(_CUT_OFF)

    # Whose the lost spans were is not known, so they count against the file's last service.
    if lost := losses(skipped.faults.total(), skipped.cut_off or content.is_cut_off):
        found = otlp.attributes_of(skipped.last_resource) | labels
        owner = {key: found[key] for key in given if key in found}
        # The id stays the same as the file grows, so that nothing is counted as lost twice.
        identity = hashlib.sha256(skipped.first_span + json.dumps(labels).encode())
        own = {attributes.PROCESS: identity.hexdigest()[:32], attributes.FILE: name_of(job.path)}
        yield otlp.loss_message(owner | own, lost)


def _as_plain_file(content: Content, job: Job, folder: Path) -> Path:
    if job.path.is_file() and not content.is_packed:
        return job.path
    with (folder / "unpacked").open("wb") as copy:
        shutil.copyfileobj(content, copy)
    return folder / "unpacked"
