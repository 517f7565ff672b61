"""A capture's record for one rank and window, as the OTLP message that `captures` is read from."""

import json
import secrets
from collections.abc import Mapping

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue

from gputrail.producers.captures.topology.target import Plan
from gputrail.schemas import native
from gputrail.schemas.models.coverage import Coverage, Verdict
from gputrail.schemas.store import attributes

_STATUSES = (Verdict.COMPLETE, Verdict.DIED, Verdict.FAILED, Verdict.STOPPED)


def _value(value: object) -> AnyValue:
    if isinstance(value, list):
        return AnyValue(array_value=ArrayValue(values=map(_value, value)))
    if isinstance(value, int):
        return AnyValue(int_value=value)
    return AnyValue(string_value=str(value).encode(errors="backslashreplace").decode())


def _pairs(given: Mapping[str, object]) -> list[KeyValue]:
    return [KeyValue(key=key, value=_value(v)) for key, v in given.items() if v is not None]


def record_message(
    plan: Plan, coverage: Coverage, span_ns: tuple[int, int], labels: Mapping[str, object]
) -> bytes:
    """`labels` are those of the imported process. Without its id, the record gets a process."""
    message = ExportTraceServiceRequest()
    own = {attributes.FORMAT: native.MESSAGE_FORMAT, attributes.PROCESS: secrets.token_hex(16)}
    batch = message.resource_spans.add()
    batch.resource.attributes.extend(_pairs({**own, **labels}))
    spans = batch.scope_spans.add().spans
    trace_id = secrets.token_bytes(16)

    def add(name: str, time_ns: int, said: Mapping[str, object]) -> None:
        times = {"start_time_unix_nano": time_ns, "end_time_unix_nano": time_ns}
        ids = {"trace_id": trace_id, "span_id": secrets.token_bytes(8)}
        spans.add(name=name, attributes=_pairs(said), **ids, **times)

    options = {"window": coverage.window, "replica": coverage.replica, "verdict": coverage.verdict}
    said = {
        "gputrail.kind": "marker",
        "gputrail.capture": plan.capture_id,
        "from_ns": span_ns[0],
        "mechanism": plan.mechanism,
        "status": coverage.verdict if coverage.verdict in _STATUSES else "incomplete",
        "detail": coverage.detail,
        "options": json.dumps(options),
        "artifacts": json.dumps([str(path) for path in coverage.artifacts]),
    }
    add("gputrail.capture", span_ns[1], said)
    if attributes.PROCESS not in labels:  # or it would seem to run for ever
        beat = {attributes.STATE: "imported", attributes.SEQUENCE: 0, attributes.EVENTS_BEFORE: 0}
        add("gputrail.heartbeat", span_ns[1], {"gputrail.kind": "heartbeat", **beat})
    return bytes(message.SerializeToString())
