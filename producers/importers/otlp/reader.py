"""Reads OTLP files, as JSON or protobuf, into messages that the pipeline accepts.

`labels` replace the file's resource attributes of the same names. `note` is told what was left out.
A file that gives no span, or that passes a limit, raises TraceFileError.
"""

import re
from collections.abc import Callable, Container, Generator, Iterator
from contextlib import suppress
from typing import BinaryIO

from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span, TracesData

from gputrail.producers.importers.otlp import json_reader as otlp_json
from gputrail.producers.importers.otlp import protobuf_reader as otlp_protobuf
from gputrail.producers.importers.otlp.batches import Batch, Skipped, pack
from gputrail.schemas import native
from gputrail.schemas.errors import TraceFileError
from gputrail.schemas.store import attributes

# OTLP's first key, or a sign that comes sooner in another format.
_FIRST_SIGN = re.compile(rb'(%b)|"traceEvents"|"ph"\s*:|\0' % otlp_json.SIGNAL_KEY.encode())


def looks_like_json(head: bytes) -> bool:
    found = _FIRST_SIGN.search(head)
    return found is not None and found[1] is not None and not looks_like_protobuf(head)


def looks_like_protobuf(head: bytes) -> bool:
    return otlp_protobuf.has_its_shape(head)


def read_json(
    stream: BinaryIO,
    labels: dict[str, str],
    note: Callable[[str], None],
    is_stored: Callable[[Batch], bool] | None = None,
    earlier: Container[bytes] | None = None,
) -> Generator[bytes, None, Skipped]:
    """One document, JSON lines, or documents that follow each other."""
    skipped = Skipped()
    batches = _not_newer(otlp_json.read_batches(stream, skipped))
    yield from pack(batches, labels, skipped, is_stored, earlier=earlier)
    skipped.report(note)
    return skipped


def read_protobuf(
    stream: BinaryIO,
    labels: dict[str, str],
    note: Callable[[str], None],
    is_stored: Callable[[Batch], bool] | None = None,
    earlier: Container[bytes] | None = None,
) -> Generator[bytes, None, Skipped]:
    """One message, or messages that each have four bytes of length before them."""
    skipped = Skipped()
    batches = _not_newer(otlp_protobuf.read_batches(stream, skipped))
    yield from pack(batches, labels, skipped, is_stored, earlier=earlier)
    skipped.report(note)
    return skipped


def attributes_of(resource: bytes) -> dict[str, str]:
    """Those that are text or whole numbers."""
    with suppress(DecodeError):
        return {
            pair.key: str(getattr(pair.value, kind))
            for pair in Resource.FromString(resource).attributes
            if (kind := pair.value.WhichOneof("value") or "") in ("string_value", "int_value")
        }
    return {}


def loss_message(resource: dict[str, str], lost: dict[str, int]) -> bytes:
    """A heartbeat with these totals. It has no number, so a later one can raise them."""

    def pairs(values: dict[str, str]) -> list[KeyValue]:
        return [
            KeyValue(key=key, value=AnyValue(string_value=text.encode(errors="replace").decode()))
            for key, text in values.items()
        ]

    said = {attributes.KIND: "heartbeat", attributes.STATE: "imported"}
    said |= {attributes.LOST_PREFIX + reason: str(events) for reason, events in lost.items()}
    heartbeat = Span(name="gputrail.heartbeat", attributes=pairs(said))
    batch = ResourceSpans(
        resource=Resource(attributes=pairs(resource)), scope_spans=[ScopeSpans(spans=[heartbeat])]
    )
    return bytes(TracesData(resource_spans=[batch]).SerializeToString())


def _not_newer(batches: Iterator[Batch]) -> Iterator[Batch]:
    for batch in batches:
        version = attributes_of(batch.owner).get(attributes.FORMAT, "")[:18]
        if version.isdecimal() and int(version) > native.MESSAGE_FORMAT:
            raise TraceFileError(
                f"a newer gputrail wrote it, in format {version}; upgrade this one"
            )
        yield batch
