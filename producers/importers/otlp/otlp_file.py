"""Reads an OTLP file, as JSON or protobuf, into messages that the pipeline accepts."""

import hashlib
import io
import json
import re
from collections.abc import Iterator

from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from gputrail.producers.importers.import_task import CUT_OFF_NOTE, ImportTask
from gputrail.producers.importers.loaded_trace import losses
from gputrail.producers.importers.otlp import json_reader, protobuf_reader
from gputrail.producers.importers.otlp.batches import Batch, ReadReport, pack
from gputrail.producers.importers.otlp.key_values import key_values, labels_of
from gputrail.producers.importers.trace_file import ChunkReader, TraceFile
from gputrail.producers.importers.version_labels import name_of
from gputrail.schemas import native
from gputrail.schemas.errors import TraceFileError
from gputrail.schemas.store import attributes

# OTLP's first key, or else a mark of another format that comes before it.
_FIRST_MARK = re.compile(rf'({json_reader.SIGNAL_KEY})|"traceEvents"|"ph"\s*:|\0')


def matches(file: TraceFile) -> bool:
    mark = _FIRST_MARK.search(file.head_text)
    return bool(mark and mark[1]) or protobuf_reader.matches(file.head)


def read_messages(file: TraceFile, task: ImportTask) -> Iterator[bytes]:
    """The task's service and version, where it has them, replace those in the file."""
    given = {attributes.SERVICE: task.service, attributes.VERSION: task.version}
    labels = {key: value for key, value in given.items() if value is not None}
    reader = protobuf_reader if protobuf_reader.matches(file.head) else json_reader
    report = ReadReport()
    batches = reader.read_file(io.BufferedReader(ChunkReader(file.chunks)), report)
    yield from pack(
        batches, labels, report, lambda batch: _is_wanted(batch, task), task.stored_digests()
    )
    if not report.kept:
        raise TraceFileError(
            f"{'; '.join(['it holds no spans', *report.notes()])}. Give a whole file of OTLP "
            "traces, such as the Collector's file exporter writes in a traces pipeline."
        )
    task.notes += report.notes()
    if file.is_cut_off and not report.is_cut_off:
        task.notes.append(CUT_OFF_NOTE)

    # Whose the lost spans were is not known, so they count against the file's last service.
    if lost := losses(report.faults.total(), report.is_cut_off or file.is_cut_off):
        found = labels_of(report.last_resource) | labels
        # The id stays the same as the file grows, so that nothing is counted as lost twice.
        identity = hashlib.sha256(report.first_span + json.dumps(labels).encode())
        own = {attributes.PROCESS: identity.hexdigest()[:32], attributes.FILE: name_of(task.path)}
        yield _loss_message({key: found.get(key) for key in given} | own, lost)


def _is_wanted(batch: Batch, task: ImportTask) -> bool:
    """False for `gputrail export`'s copy of a process that the store has.

    The recorder's own batches have a thread or a kind on their scopes, or end in a heartbeat. They
    are numbered, so the pipeline knows which of them it has.
    """
    labels = labels_of(batch.resource)
    version = labels.get(attributes.FORMAT, "")[:18]
    if version.isdecimal() and int(version) > native.MESSAGE_FORMAT:
        raise TraceFileError(f"a newer gputrail wrote it, in format {version}; upgrade this one")
    if not task.has_process(labels.get(attributes.PROCESS, "")):
        return True
    for group in batch.groups:
        is_heartbeat = any(b"gputrail.heartbeat" in span for span in group.spans[-1:])
        if is_heartbeat or b"thread.id" in group.scope or b"gputrail.kind" in group.scope:
            return True
    task.is_duplicate = True
    return False


def _loss_message(resource: dict[str, str | None], lost: dict[str, int]) -> bytes:
    """Make a heartbeat with these totals. It has no number, so a later one can raise them."""
    totals = {attributes.KIND: "heartbeat", attributes.STATE: "imported"}
    totals |= {attributes.LOST_PREFIX + reason: str(events) for reason, events in lost.items()}
    message = TracesData()
    batch = message.resource_spans.add()
    batch.resource.attributes.extend(key_values(resource))
    batch.scope_spans.add().spans.add(name="gputrail.heartbeat", attributes=key_values(totals))
    return bytes(message.SerializeToString())
