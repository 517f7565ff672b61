"""Builds the OTLP message that gives the `captures` view its row for one rank and window."""

import json
import secrets
from collections.abc import Mapping

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from gputrail.producers.captures.topology.target import Plan
from gputrail.producers.importers.otlp.key_values import key_values
from gputrail.schemas import native
from gputrail.schemas.models.coverage import Coverage, Verdict
from gputrail.schemas.store import attributes

_STATUSES = (Verdict.COMPLETE, Verdict.DIED, Verdict.FAILED, Verdict.STOPPED)


def record_message(
    plan: Plan, coverage: Coverage, time_range_ns: tuple[int, int], labels: Mapping[str, object]
) -> bytes:
    """`labels` are the imported process's. If they lack its id, the record gets a new process."""
    message = ExportTraceServiceRequest()
    own = {attributes.FORMAT: native.MESSAGE_FORMAT, attributes.PROCESS: secrets.token_hex(16)}
    batch = message.resource_spans.add()
    batch.resource.attributes.extend(key_values({**own, **labels}))
    spans = batch.scope_spans.add().spans
    trace_id = secrets.token_bytes(16)

    def add(name: str, time_ns: int, values: Mapping[str, object]) -> None:
        times = {"start_time_unix_nano": time_ns, "end_time_unix_nano": time_ns}
        ids = {"trace_id": trace_id, "span_id": secrets.token_bytes(8)}
        spans.add(name=name, attributes=key_values(values), **ids, **times)

    options = {"window": coverage.window, "replica": coverage.replica, "verdict": coverage.verdict}
    values = {
        "gputrail.kind": "marker",
        "gputrail.capture": plan.capture_id,
        "from_ns": time_range_ns[0],
        "mechanism": plan.mechanism,
        "status": coverage.verdict if coverage.verdict in _STATUSES else "incomplete",
        "detail": coverage.detail,
        "options": json.dumps(options),
        "artifacts": json.dumps([str(path) for path in coverage.artifacts]),
    }
    add("gputrail.capture", time_range_ns[1], values)
    if attributes.PROCESS not in labels:  # or it would seem to run for ever
        heartbeat = {
            attributes.STATE: "imported",
            attributes.SEQUENCE: 0,
            attributes.EVENTS_BEFORE: 0,
        }
        add("gputrail.heartbeat", time_range_ns[1], {"gputrail.kind": "heartbeat", **heartbeat})
    return bytes(message.SerializeToString())
