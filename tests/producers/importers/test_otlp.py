"""OTLP files, as JSON and as protobuf."""

import base64
import io
import itertools
import json
import tempfile
import tracemalloc
from pathlib import Path

import pytest
from google.protobuf.json_format import MessageToDict
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import gputrail
from gputrail.producers.importers.import_task import ImportTask
from gputrail.producers.importers.otlp import json_reader, otlp_file, protobuf_reader
from gputrail.producers.importers.otlp.batches import ReadReport, pack
from gputrail.producers.importers.trace_file import ChunkReader, TraceFile
from gputrail.schemas.errors import TraceFileError
from tests.support import otlp_strategies
from tests.support.otlp import message, span, spans_of
from tests.support.traces import REAL


def packed(chunks, reader=json_reader, labels=None, report=None):
    report = report or ReadReport()
    batches = reader.read_file(io.BufferedReader(ChunkReader(iter(chunks))), report)
    return pack(batches, labels or {}, report)


def read(data, reader=json_reader, labels=None):
    data, report = data.encode() if isinstance(data, str) else data, ReadReport()
    return list(packed([data], reader, labels, report)), report.notes()


def opened(data):
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        trace = TraceFile(file, lambda _: None)
        trace.chunks = iter(list(trace.chunks))
    return trace


def refusal(data):
    task = ImportTask(Path("spans"), None, None, Path(), [], lambda _: None)
    with pytest.raises(TraceFileError) as refused:
        list(otlp_file.read_messages(opened(data), task))
    return str(refused.value)


def names(messages):
    return [found.name for payload in messages for found in spans_of(payload)]


def document(*spans, **options):
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "shop"}}]}
    spans = [{"name": s} if isinstance(s, str) else s for s in spans]
    batch = {"resource": resource, "scopeSpans": [{"spans": spans}]}
    return json.dumps({"resourceSpans": [batch]}, **options)


def prefixed(*messages):
    return b"".join(len(payload).to_bytes(4, "big") + payload for payload in messages)


def flattened(*requests):
    """As text, since NaN does not equal itself."""
    return [
        (
            str(batch.resource),
            batch.schema_url,
            str(group.scope),
            group.schema_url,
            str(found),
        )
        for request in requests
        for batch in request.resource_spans
        for group in batch.scope_spans
        for found in group.spans
    ]


def respelled(value, random):
    """Protobuf's JSON as OTLP has it, in any key order and either case of hex."""
    if isinstance(value, list):
        return [respelled(item, random) for item in value]
    if not isinstance(value, dict):
        return value
    members = [("later", {"x": [1.5, None]})]
    for key, item in value.items():
        plain = key.replace("_", "").lower()
        if plain in ("traceid", "spanid", "parentspanid"):
            item = random.choice([str.upper, str.lower])(base64.b64decode(item).hex())
        elif plain.endswith(("unixnano", "intvalue")):
            item = random.choice([int, str])(item)
        members.append((key, respelled(item, random)))
    random.shuffle(members)
    return dict(members)


@settings(max_examples=20, phases=[Phase.generate])  # shrinking one takes minutes
@given(otlp_strategies.requests, st.booleans(), st.booleans(), st.randoms(use_true_random=True))
def test_any_request_reads_as_the_official_classes_hold_it(request, snake, numbers, random):
    request.resource_spans[0].scope_spans[0].spans.append(span("at least one"))
    printed = MessageToDict(
        request, preserving_proto_field_name=snake, use_integers_for_enums=numbers
    )
    text = json.dumps(respelled(printed, random), indent=random.choice([None, 0, 2]))
    binary = request.SerializeToString()
    for data, reader in [
        (text, json_reader),
        (json.dumps(printed), json_reader),  # with ids in base64
        (binary, protobuf_reader),
        (prefixed(binary), protobuf_reader),
    ]:
        messages, notes = read(data, reader)
        assert flattened(*map(ExportTraceServiceRequest.FromString, messages)) == flattened(request)
        assert notes == []


@pytest.mark.real_traces
@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("proto-example.json", (1, 1, "5b8efff798038103d269b633813fc60c", "my.service")),
        ("spec-file-exporter.jsonl", (8, 0, None, None)),
        ("jaeger-multi.jsonl", (4, 1, "c620759e5d60fafb8ee0922b30e06bc6", "example-trace")),
    ],
)
def test_published_files(workspace, name, answer):
    data = Path(REAL, "otlp", name).read_bytes()
    assert (otlp_file.matches(opened(data)), protobuf_reader.matches(data)) == (True, False)
    messages, notes = read(data)
    workspace.send(*messages)
    query = "select count(*), count(distinct trace_id), max(trace_id), max(service) from spans"
    assert (workspace.one(query), notes) == (answer, [])


def test_an_old_and_untidy_file_reaches_the_store_exactly(workspace):
    data = b"""{"resource_spans": [{"instrumentationLibrarySpans": [{"spans": [
      {"traceId": "5B8EFFF798038103D269B633813FC60C", "spanId": "EEE19B7EC3C1B174",
       "parentSpanId": "", "name": "caf\xe9 \\ud800", "kind": "SPAN_KIND_SERVER", "links": null,
       "startTimeUnixNano": 1.800000000000000001e18, "end_time_unix_nano": 1800000000000000004,
       "status": {"code": "STATUS_CODE_ERROR"}}],
      "instrumentationLibrary": {"name": "old"}}],
      "resource": {"attributes": [{"key": "service.name", "value": {"stringValue": "theirs"}},
                                  {"key": "host.name", "value": {"stringValue": "h"}}]}}]}
    """.replace(b"\n", b"\r\n")
    workspace.send(*read(data, labels={"service.name": "ours", "service.version": "2"})[0])
    assert workspace.one(
        "select trace_id, parent_span_id, name, span_kind, status, start_ns, duration_ns, "
        "scope->>'name', service, resource::text from spans"
    ) == (
        *("5b8efff798038103d269b633813fc60c", None, "caf\ufffd \ufffd", "server", "error"),
        *(1800000000000000001, 3, "old", "ours"),
        '{"host.name":"h","service.name":"ours","service.version":"2"}',
    )


@pytest.mark.parametrize("between", ["", " ", "\n", "\r\n\r\n", "\n\ufeff", "\n{}\n"])
@pytest.mark.parametrize("indent", [None, 2])
def test_documents_follow_each_other(between, indent):
    messages, notes = read(between.join(document(name, indent=indent) for name in "abc"))
    assert (names(messages), notes) == (["a", "b", "c"], [])


def test_other_signals_are_counted():
    logs, metrics = ExportLogsServiceRequest(), ExportMetricsServiceRequest()
    for _ in range(12):
        logs.resource_logs.add().scope_logs.add().log_records.add(time_unix_nano=1)
    group = metrics.resource_metrics.add().scope_metrics.add()
    for name in ("a", "sixteen.letters.", "c"):
        group.metrics.add(name=name).gauge.data_points.add(as_int=1)
    lines = [json.dumps(MessageToDict(logs)), document("a"), json.dumps(MessageToDict(metrics))]
    binary = prefixed(logs.SerializeToString(), message([span("a")]), metrics.SerializeToString())
    for messages, notes in (read("\n".join(lines)), read(binary, protobuf_reader)):
        assert names(messages) == ["a"]
        assert notes == ["12 log record(s) and 3 metric(s) were skipped"]
    assert "no spans; 12 log record" in refusal(logs.SerializeToString())


@pytest.mark.parametrize("form", ["line", "pretty", "bare", "prefixed"])
def test_a_file_cut_anywhere_gives_its_whole_spans(form):
    if form in ("line", "pretty"):
        data = document("a", "b", "c", indent=1 if form == "pretty" else None).encode()
        reader = json_reader
        ends = [data.index(b"}", data.index(b'"%c"' % name)) + 1 for name in b"abc"]
    else:
        data, reader = message([span(name) for name in "abc"]), protobuf_reader
        data = prefixed(data) if form == "prefixed" else data
        ends = [data.index(s := span(name).SerializeToString()) + len(s) for name in "abc"]
    for size in range(1, len(data)):
        if whole := sum(end <= size for end in ends):
            messages, notes = read(data[:size], reader)
            assert names(messages) == list("abc"[:whole])
            assert notes == [f"the file is cut off, so only its {whole} whole span(s) were read"]
        else:
            assert read(data[:size], reader) == ([], ["the file is cut off"])
    assert "no spans; the file is cut off" in refusal(data[: ends[0] - 1])


@pytest.mark.parametrize("after", ["\n", ""])
def test_a_line_that_stops_anywhere_does_not_cost_the_next(after):
    line = document({"name": "lost", "attributes": [{"key": "k", "value": {"boolValue": True}}]})
    for size in range(1, len(line)):
        messages, notes = read(f"{document('a')}\n{line[:size]}{after}{document('b')}\n")
        assert [name for name in names(messages) if name != "lost"] == ["a", "b"], line[:size]
        assert notes[0].startswith("1 line(s) or document(s) were damaged")
        assert "on line 2" in notes[0]


def test_bad_lines_and_spans_are_counted():
    bad = [
        {"traceId": "abc"},
        {"spanId": "00" * 16},
        {"startTimeUnixNano": "1e999999999"},
        {"startTimeUnixNano": -1},
        {"endTimeUnixNano": 1.5},
        {"name": 7},
        {"events": {}},
        None,
    ]
    lines = ["starting up", document("a", *bad, "b"), '{"level": "info"}', "[1]", document("c")]
    messages, (damaged, invalid) = read("\n".join(lines))
    assert names(messages) == ["a", "b", "c"]
    assert damaged.startswith("3 line(s)")
    assert invalid == (
        "8 span(s) were not valid OTLP and were skipped (the first on line 2: traceId cannot be "
        "'abc')"
    )


def test_a_bad_span_or_message_in_protobuf_costs_only_itself(workspace):
    wrong = span("wrong")
    wrong.trace_id = b"short"
    first = message([span("a"), wrong, span("bX")]).replace(b"bX", b"b\xff")
    messages, notes = read(prefixed(first, b"\x0a\x01\x07", message([span("c")])), protobuf_reader)
    workspace.send(*messages)
    assert workspace.sql("select name from spans order by 1") == [("a",), ("b\ufffd",), ("c",)]
    assert [note[:12] for note in notes] == ["1 span(s) we", "1 message(s)"]


def test_a_damaged_resource_is_counted_when_labels_are_given():
    damaged = message([span("lost")]).replace(b"\x0a\x0cservice.name", b"\x07\x0cservice.name")
    messages, notes = read(damaged + message([span("a")]), protobuf_reader, {"k": "v"})
    assert names(messages) == ["a"]
    assert notes[0].startswith("1 span(s) were not valid")


def test_a_recorders_own_batches_keep_their_ledger(recording):
    gputrail.mark("ours")
    gputrail.stop()
    files = sorted(recording.spool.glob("*/*.otlp"))
    messages, _ = read(b"".join(file.read_bytes() for file in files), protobuf_reader)
    for file in files:
        file.unlink()
    recording.send(*messages)
    assert recording.one("select name, ended from spans join processes using (process)") == (
        "ours",
        "stopped",
    )


@pytest.mark.parametrize(
    "data", [b"", b"\n", b"{}", b'{"traceEvents": []}', b"SQLite format 3\0", bytes(range(256))]
)
def test_an_empty_or_foreign_file_is_refused(data):
    assert not otlp_file.matches(opened(data))
    assert read(data, protobuf_reader)[0] == []
    assert "holds no spans" in refusal(data)


def test_each_form_is_told_from_its_head():
    binary = message([span(document("inside"))] * 2000)
    for data in (binary, prefixed(binary), message([span("a")])):
        assert protobuf_reader.matches(opened(data).head)
    for text in (document("a"), "\n" + document("a", indent=10), "\n\n\n" + document("a")):
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32-be"):
            file = opened(text.encode(encoding))
            assert (otlp_file.matches(file), protobuf_reader.matches(file.head)) == (True, False)
    assert not otlp_file.matches(opened(b'[{"ph": "X", "args": {"resourceSpans": []}}]'))
    assert not otlp_file.matches(opened(b"\x0a\x04\x40\x01\x50\x02"))  # a Perfetto packet


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_each_encoding_gives_the_same_messages(encoding):
    text = (document("caf\xe9 \U0001f600" * 9000, ensure_ascii=False) + "\r\n") * 3
    assert read(text.encode(encoding)) == read(text)
    assert names(read(text)[0]) == ["caf\xe9 \U0001f600" * 9000] * 3


def test_limits_refuse_without_reading_on():
    opening = b'{"resourceSpans":[{"scopeSpans":[{"spans":[{"name":'
    for start, filler, says in [(b'"', b"x", "limit of 4 MB"), (b"", b"[", "limit of 30 levels")]:
        endless = itertools.chain([opening + start], itertools.repeat(filler * 65536))
        with pytest.raises(TraceFileError, match=says):
            list(packed(endless))
    with pytest.raises(TraceFileError, match="limit of 4 MB"):
        read(message([span("x" * 4_000_001)]), protobuf_reader)
    assert names(read(document("x" * 3_900_000))[0]) == ["x" * 3_900_000]


def test_nesting_up_to_the_limit_is_stored(workspace):
    def nested(levels):
        value = {"intValue": 1}
        for _ in range(levels):
            value = {"kvlistValue": {"values": [{"key": "k", "value": value}]}}
        return document({"attributes": [{"key": "k", "value": value}]})

    workspace.send(*read(nested(30))[0])
    assert workspace.one("select attributes from spans").count("{") == 31
    with pytest.raises(TraceFileError, match="limit of 30 levels"):
        read(nested(31))


def test_one_large_resource_becomes_small_messages():
    expected = [f"{number:010000}" for number in range(700)]
    binary = message([span(name) for name in expected])
    for messages, _ in (read(document(*expected)), read(binary, protobuf_reader)):
        assert names(messages) == expected
        assert max(map(len, messages)) < 2_100_000
        assert all(b"service.name" in payload for payload in messages)


def test_memory_does_not_grow_with_the_lines():
    line = document(*["x" * 20_000] * 5).encode() + b"\n"
    tracemalloc.start()
    try:
        total = sum(map(len, packed([line] * 600)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert total > 60_000_000
    assert peak < 12_000_000
