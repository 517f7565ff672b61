"""POST /v1/traces."""

import gzip
import json
import zlib

import pytest
import zstandard
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from gputrail.producers.receiver.body import receive
from gputrail.schemas import native
from tests.support import otlp
from tests.support.server import Server

PROTOBUF, JSON = "application/x-protobuf", "application/json"
IDLE = "--commit-seconds", 240  # so that what is received stays in the spool


def post(server, body, type_=PROTOBUF, encoding=""):
    headers = {"Content-Type": type_, "Content-Encoding": encoding}
    return server.request("POST", "/v1/traces", body, headers)


def as_json(*spans):
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}).encode()


def test_the_stock_exporter_delivers_and_what_was_answered_outlives_a_kill(workspace):
    server = Server(workspace, *IDLE)
    for compression in Compression:
        provider = TracerProvider(resource=Resource({"service.name": compression.value}))
        exporter = OTLPSpanExporter(f"{server.url}/v1/traces", compression=compression)
        provider.add_span_processor(BatchSpanProcessor(exporter))
        tracer = provider.get_tracer("test")
        for number in range(600):
            with tracer.start_as_current_span("request", attributes={"n": number}):
                tracer.start_span("child").end()
        provider.shutdown()
    server.process.kill(), server.process.wait()
    assert workspace.sql(
        """select parent.service, count(*), sum((parent.attributes->>'n')::int)
           from spans as parent join spans as child on child.parent_span_id = parent.span_id
           group by 1 order by 1"""
    ) == sorted((compression.value, 600, sum(range(600))) for compression in Compression)
    assert {"none", "gzip"} <= {compression.value for compression in Compression}


def test_each_request_is_answered_in_its_own_form(workspace):
    server = Server(workspace, "--body-bytes", "2MB")
    good = {"name": "json", "traceId": "AB" * 16, "startTimeUnixNano": "1800000000000000001"}
    for body in (b"{}", b'{"future": {"resourceSpans": []}}', as_json(good), as_json(good)):
        reply = post(server, body, "Application/JSON; charset=utf-8")
        assert (reply.status, reply.headers["Content-Type"], reply.json()) == (200, JSON, {})
    partial = post(server, as_json({"name": "kept"}, {"spanId": "12"}), JSON).json()
    assert partial["partialSuccess"]["rejectedSpans"] == "1"
    assert "spanId cannot be '12'" in partial["partialSuccess"]["errorMessage"]

    message = otlp.message([otlp.span("packed")])
    for body, encoding in [(b"", ""), (zstandard.compress(message), "zstd")]:
        reply = post(server, body, encoding=encoding)
        assert (reply.status, reply.headers["Content-Type"], reply.body) == (200, PROTOBUF, b"")
    bad_id = otlp.span("bad id")
    bad_id.span_id = b"12"
    reply = post(server, otlp.message([bad_id, otlp.span("small"), otlp.span("x" * 1_000_000)]))
    assert ExportTraceServiceResponse.FromString(reply.body).partial_success.rejected_spans == 2

    zeros, refused = bytes(50_000_000), otlp.message([otlp.span("refused")] * 2)
    for body, encoding, status, words in [
        (refused[:-5], "", 400, "ends in the middle"),
        (refused + b"\x07", "", 400, "Nothing was stored"),
        (b"hello", "", 400, "not OTLP"),
        (otlp.message([Span()] * 200_001), "", 413, "over 200,000"),
        (b"\n\0" * 600_000, "", 413, "over 50,000"),
        (refused, "gzip", 400, "not whole gzip"),
        (gzip.compress(refused)[:-5], "gzip", 400, "not whole gzip"),
        (zlib.compress(refused)[:-2], "deflate", 400, "not whole deflate"),
        (zstandard.compress(refused)[:-2], "zstd", 400, "not whole zstd"),
        (refused, "br", 415, "Content-Encoding"),
        (zeros[: 2**21 + 1], "", 413, "--body-bytes"),
        (gzip.compress(zeros), "gzip", 413, "--body-bytes"),
        (zlib.compress(zeros), "deflate", 413, "--body-bytes"),
        (zstandard.compress(zeros), "zstd", 413, "--body-bytes"),
    ]:
        reply = post(server, body, encoding=encoding)
        assert (reply.status, words in Status.FromString(reply.body).message) == (status, True)
    for body in (as_json({"name": "refused"}, {})[:-4], b"[1]", b"[" * 100_000):
        reply = post(server, body, JSON)
        assert (reply.status, reply.json()["code"]) == (400, 3)
    assert post(server, b"{}", "text/plain").status == 415
    assert server.get("/v1/traces").status == 405

    server.stop()
    assert workspace.sql("select name, trace_id, start_ns % 10 from spans order by 1") == [
        ("json", "ab" * 16, 1),
        ("kept", None, None),
        ("packed", None, 0),
        ("small", None, 0),
    ]
    assert workspace.stored("from rejected") == []


def test_a_full_or_unwritable_spool_asks_for_the_batch_again(workspace):
    server = Server(workspace, "--spool-bytes", "1MB", *IDLE)
    bodies = [otlp.message([otlp.span(f"{number}" * 600_000)]) for number in range(4)]
    replies = [post(server, body) for body in bodies[:3]]
    full = replies[-1]
    assert (full.status, full.headers["Retry-After"]) == (503, "2")
    assert "spool is full" in Status.FromString(full.body).message
    taken = [reply.status for reply in replies].count(200)
    server.stop()
    assert workspace.one("select count(*) from spans") == taken > 0

    server = Server(workspace, "--spool", workspace.folder / "store/_delta_log" / f"{0:020}.json")
    assert post(server, bodies[3]).status == 503
    assert server.get("/healthz").status == 503
    assert "cannot use the spool" in server.stop()


@pytest.mark.parametrize("scopes", [1, 40_000])
def test_a_large_request_is_cut_into_messages_that_kafka_takes(scopes):
    spans = [{"name": "n" * 30}] * (40_000 // scopes)
    resource = {"attributes": [{"key": "k", "value": {"stringValue": "v" * 89_000}}]}
    request = {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": spans}] * scopes}]}
    received = receive(json.dumps(request).encode(), is_json=True)
    assert max(map(len, received.messages)) <= native.MAX_MESSAGE_BYTES
    assert sum(len(otlp.spans_of(message)) for message in received.messages) == 40_000


def test_equal_pieces_of_one_request_are_all_stored_and_stored_once(workspace):
    unknown_field = b"\x78\x01"
    body = unknown_field + otlp.message([otlp.span("x" * 1000)] * 3000)
    for _ in range(2):
        workspace.send(*receive(body, is_json=False).messages)
    assert workspace.one("select count(*) from spans") == 3000


def test_a_large_resource_is_refused_in_a_small_request_too():
    received = receive(otlp.message([otlp.span("a")], {"k": "v" * 91_000}), is_json=False)
    assert (received.messages, received.refused) == ([], 1)
