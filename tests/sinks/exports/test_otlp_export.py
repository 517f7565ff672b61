import json

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue

import gputrail
from gputrail.producers.importers.otlp.wire import CHILD, FIRST
from gputrail.schemas import native
from gputrail.schemas.store.wire import frame
from tests.sinks.exports.samples import (
    assert_same,
    event,
    imported,
    rows_of,
    store_events,
)
from tests.support.otlp import EPOCH_NS, span, spans_of
from tests.support.otlp_strategies import requests
from tests.support.traces import REAL, import_traces

NAMES = "spans.binpb", "spans.jsonl.gz"


def test_a_recording_comes_back_with_every_column(workspace, gpu_job, export):
    for name in NAMES:
        assert_same(
            workspace.store, imported(export("otlp", name)), "from spans", "from node_stats"
        )


@pytest.mark.heavy
def test_any_senders_spans_come_back(workspace, export):
    @settings(max_examples=25, phases=[Phase.generate])
    @given(st.lists(requests, min_size=1, max_size=3))
    def send(some):
        workspace.send(*(request.SerializeToString() for request in some))

    send()
    assert workspace.deliver().events > 50
    for name in NAMES:
        assert_same(workspace.store, imported(export("otlp", name)), "from spans")


@pytest.mark.real_traces
@pytest.mark.heavy
def test_real_traces_come_back(workspace, export):
    import_traces(REAL / "otlp", REAL / "nsys", REAL / "kineto" / "h100-bert.json.gz")
    digest = "select version, kind, count(*), sum(hash(spans)) from spans group by all"
    for name in NAMES:
        assert_same(workspace.store, imported(export("otlp", name)), digest, "from node_stats")


def test_json_is_as_the_specification_has_it(workspace, command):
    sent = event("copy", 5, 7, kind="memcpy", bytes=64)
    sent.trace_id, sent.span_id, sent.kind = bytes(range(16)), b"\xff" * 8, 2
    sent.status.code = 2
    store_events(workspace, sent)
    [line] = command("export", "otlp", "--encoding", "json").out.splitlines()
    [batch] = json.loads(line)["resourceSpans"]
    assert batch["resource"]["attributes"] == [
        {"key": "service.name", "value": {"stringValue": "other"}}
    ]
    assert batch["scopeSpans"][0]["spans"] == [
        {
            "traceId": "000102030405060708090a0b0c0d0e0f",
            "spanId": "ffffffffffffffff",
            "name": "copy",
            "kind": 2,
            "startTimeUnixNano": str(EPOCH_NS + 5),
            "endTimeUnixNano": str(EPOCH_NS + 12),
            "attributes": [
                {"key": "gputrail.kind", "value": {"stringValue": "memcpy"}},
                {"key": "gputrail.bytes", "value": {"intValue": "64"}},
            ],
            "status": {"code": 2},
        }
    ]


@pytest.mark.heavy
def test_a_large_file_is_one_request_of_small_parts_for_the_official_classes(recording, export):
    for number in range(20_000):
        with gputrail.range("x" * 100, number=number):
            pass
    recording.deliver()
    data = export("otlp", "spans.binpb").read_bytes()
    parts = ExportTraceServiceRequest.FromString(data).resource_spans
    assert max(part.ByteSize() for part in parts) < 1_000_000 < len(data)
    assert [one.attributes[-1].value.int_value for one in spans_of(data)] == list(range(20_000))


def test_its_own_store_does_not_count_it_twice(recording, export):
    with gputrail.range("once"):
        pass
    recording.deliver()
    for name in NAMES:
        assert "in the store already" in import_traces(export("otlp", name))[1]
    assert rows_of(recording.store, "select execution_count from node_stats") == [(1,)]


def test_attributes_that_are_nested_too_deeply_become_one_text(workspace, export):
    value = AnyValue(int_value=1).SerializeToString()
    for _ in range(70):  # more than the official classes take
        value = frame(0x2A, frame(FIRST, value))
    deep = span("deep").SerializeToString() + frame(0x4A, frame(FIRST, b"a") + frame(CHILD, value))
    workspace.send(frame(FIRST, frame(CHILD, frame(CHILD, deep))))
    workspace.deliver()
    [[kept]] = [one.attributes for one in spans_of(export("otlp", "spans.binpb").read_bytes())]
    assert kept.value.string_value == '{"a":' + "[" * 70 + "1" + "]" * 70 + "}"


def test_the_native_writer_checks_its_buffers():
    with pytest.raises(ValueError, match="start_ns is too short"):
        native.export_otlp(2, {"start_ns": (b"", bytes(15), b"")}, False)
