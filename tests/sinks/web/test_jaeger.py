import json

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

import gputrail
from gputrail.sinks.web.jaeger import route as jaeger
from gputrail.sinks.web.jaeger import traces as jaeger_traces
from tests.support import otlp
from tests.support.server import Server
from tests.support.traces import import_traces, pytorch_trace, write
from tests.support.workspace import Workspace

START_US = otlp.EPOCH_NS // 1000
HOUR_NS = 3600 * 10**9


def trace_id(number):
    return f"ff{number:014x}f0{number:014x}"  # both halves are stored as negative numbers


def span(trace, number, name, after_ns, duration_ns, parent=0, attributes=None):
    made = otlp.span(name, duration_ns, otlp.EPOCH_NS + after_ns)
    made.trace_id, made.span_id = bytes.fromhex(trace_id(trace)), number.to_bytes(8)
    made.parent_span_id = parent.to_bytes(8) if parent else b""
    made.attributes.extend(otlp.key_values(attributes or {}))
    return made


def requests():
    """Request n begins after n hours and takes n ms. The third fails."""
    front, back = [], []
    for n in range(1, 6):
        attributes = {"user": f"u{n % 2}", "a/b.c": n, "ok": n != 3, "share": 0.5, "id": 2**60}
        front.append(span(n, 1, "GET", n * HOUR_NS + 999, n * 10**6, 0, attributes))
        back.append(span(n, 2, "infer", n * HOUR_NS + 1500, 400, 1))
    front[2].status.code, front[2].status.message, front[2].kind = 2, "boom", Span.SPAN_KIND_SERVER
    front[2].events.add(name="retry", time_unix_nano=otlp.EPOCH_NS + 3 * HOUR_NS + 5000)
    front[2].events[0].attributes.extend(otlp.key_values({"attempt": 2}))
    front[2].links.add(trace_id=bytes.fromhex(trace_id(2)), span_id=(1).to_bytes(8))
    large = [span(9, 1, "job", 0, 10**9)]
    large += [span(9, n, "part", n, n, 1) for n in range(2, jaeger.MAX_SPANS_IN_TRACE + 12)]
    return [
        otlp.message(front, {"service.name": "front", "host.name": "h1"}),
        otlp.message(back, {"service.name": "team/back é"}),
        otlp.message(large, {"service.name": "large"}),
        otlp.message([span(8, 1, "x'; --", 0, 5), otlp.span("no ids")], {"service.name": ""}),
    ]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("jaeger"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUTRAIL_SPOOL", str(workspace.spool))
        patch.setenv("GPUTRAIL_STORE", str(workspace.store))
        workspace.send(*requests())
        workspace.deliver()
        import_traces(write(workspace.folder / "step.json", pytorch_trace()), service="torch")
        started = Server(workspace)
    try:
        yield started
        started.stop()
    finally:
        workspace.clean_up()


def data(server, path, **parameters):
    reply = server.get(path, **parameters)
    assert reply.status == 200, reply.text
    return reply.json()["data"]


def tags(holder, field="tags"):
    return {tag["key"]: (tag["type"], tag["value"]) for tag in holder[field]}


def test_services_and_operations(server):
    services = ["front", "large", "team/back é", "torch", "unknown_service"]
    assert data(server, "/api/services") == services
    assert data(server, "/api/services/large/operations") == ["job", "part"]
    assert data(server, "/api/services/team/back%20%C3%A9/operations") == ["infer"]
    assert data(server, "/api/services/unknown_service/operations") == ["no ids", "x'; --"]
    assert data(server, "/api/services/nobody/operations") == []


def test_a_trace_has_all_of_its_spans_with_their_tags_logs_and_processes(server):
    [trace] = data(server, f"/api/traces/{trace_id(3).upper()}")
    root, child = trace["spans"]
    assert (trace["traceID"], trace["warnings"]) == (trace_id(3), None)
    assert (root["startTime"], root["duration"]) == (START_US + 3 * 3600 * 10**6, 3000)
    assert tags(root).items() >= {
        ("user", ("string", "u1")),
        ("a/b.c", ("int64", 3)),
        ("ok", ("bool", False)),
        ("share", ("float64", 0.5)),
        ("id", ("string", str(2**60))),
        ("error", ("bool", True)),
        ("otel.status_description", ("string", "boom")),
        ("span.kind", ("string", "server")),
        ("gputrail.start_ns", ("string", str(otlp.EPOCH_NS + 3 * HOUR_NS + 999))),
    }
    [log] = root["logs"]
    assert log["timestamp"] == root["startTime"] + 5
    assert tags(log, "fields") == {"event": ("string", "retry"), "attempt": ("int64", 2)}
    first = "0000000000000001"
    assert root["references"] == [
        {"refType": "FOLLOWS_FROM", "traceID": trace_id(2), "spanID": first}
    ]
    assert child["references"] == [{"refType": "CHILD_OF", "traceID": trace_id(3), "spanID": first}]
    assert (child["duration"], tags(child)["gputrail.duration_ns"]) == (0, ("int64", 400))
    assert "error" not in tags(child)
    assert trace["processes"][child["processID"]]["serviceName"] == "team/back é"
    assert tags(trace["processes"][root["processID"]]) == {"host.name": ("string", "h1")}


@pytest.mark.parametrize(
    ("parameters", "numbers"),
    [
        ({}, [5, 4, 3, 2, 1]),
        ({"limit": 2, "operation": "", "tags": "", "lookback": "custom"}, [5, 4]),
        ({"operation": "infer"}, []),
        ({"service": "team/back é", "operation": "infer", "maxDuration": "0.4µs"}, [5, 4, 3, 2, 1]),
        ({"service": "unknown_service"}, [8]),
        ({"service": "unknown_service", "operation": "x'; --"}, [8]),
        ({"minDuration": "2ms", "maxDuration": "3ms1000us"}, [4, 3, 2]),
        ({"minDuration": "1h"}, []),
        ({"start": START_US + 7200 * 10**6, "end": START_US + 3 * 3600 * 10**6}, [3, 2]),
        ({"start": START_US + 7200 * 10**6 + 1, "end": 10**25}, [5, 4, 3]),
        ({"tags": '{"user": "u0"}'}, [4, 2]),
        ({"tags": '{"user": "u1", "a/b.c": "1", "host.name": "h1"}', "limit": 1}, [1]),
        ({"tags": '{"error": "true"}'}, [3]),
        ({"tag": ["ok:true", "user:u1"]}, [5, 1]),
        ({"tags": json.dumps({"'\"$.[*": "'", "": "", "*": "u1"})}, []),
    ],
)
def test_a_search_gives_the_newest_traces_that_match(server, parameters, numbers):
    found = data(server, "/api/traces", **{"service": "front"} | parameters)
    assert [trace["traceID"] for trace in found] == list(map(trace_id, numbers))


def test_a_kernel_is_found_within_the_step_that_launched_it(server):
    wanted = '{"gputrail.kind": "kernel", "gputrail.short_name": "gemm", "gputrail.stream": "7"}'
    [trace] = data(server, "/api/traces", service="torch", tags=wanted)
    assert data(server, f"/api/traces/{trace['traceID']}") == [trace]
    spans = {span["spanID"]: span for span in trace["spans"]}
    [at] = (span for span in spans.values() if "gemm" in span["operationName"])
    above = []
    while at["references"]:
        at = spans[at["references"][0]["spanID"]]
        above.append(at["operationName"])
    assert "aten::addmm" in above


def test_a_large_trace_keeps_its_longest_spans_and_says_so(server):
    [trace] = data(server, f"/api/traces/{trace_id(9)}")
    numbers = [int(span["spanID"], 16) for span in trace["spans"]]
    assert numbers == [1, *range(13, jaeger.MAX_SPANS_IN_TRACE + 12)]
    assert "Only 10,000 of this trace's 10,011" in trace["spans"][0]["warnings"][0]
    [listed] = data(server, "/api/traces", service="large", limit=10**9)
    assert len(listed["spans"]) == jaeger.MAX_SPANS_IN_SEARCH


def test_a_cut_trace_keeps_the_short_spans_above_its_long_ones(workspace):
    spans = [span(1, 1, "step", 0, 50), span(1, 2, "layer", 1, 40, 1)]
    for n in range(10, 20):
        spans += [span(1, n, "launch", n, 1, 2), span(1, n + 10, "gemm", 1000 * n, 100 + n, n)]
    # Each is its own ancestor, and one's parent is not stored.
    spans += [span(2, n, "loop", n, n, n % 8 + 1) for n in range(1, 9)]
    spans.append(span(2, 9, "orphan", 9, 100, 77))
    workspace.send(otlp.message(spans))
    workspace.deliver()
    with gputrail.Store(workspace.store) as store:
        ids = store.sql("select distinct trace_id_high, trace_id_low from _spans order by 1")
        step, loop = jaeger_traces.traces(store, ids.fetchall(), 6)
    assert [int(span["spanID"], 16) for span in step["spans"]] == [1, 2, 18, 19, 28, 29]
    assert [span["operationName"] for span in loop["spans"]] == ["loop"] * 5 + ["orphan"]


def test_dependencies_count_calls_between_services(server):
    end_ms = START_US // 1000 + 3600_000 * 4 + 1
    assert data(server, "/api/dependencies", endTs=end_ms, lookback=9000_000) == [
        {"parent": "front", "child": "team/back é", "callCount": 3}
    ]
    assert data(server, "/api/dependencies", endTs=1000) == []


@pytest.mark.parametrize(
    ("path", "code", "said"),
    [
        ("/api/traces", 400, "'service' is required"),
        ("/api/traces?service=a&minDuration=5", 400, "like 500us"),
        ("/api/traces?service=a&minDuration=2s&maxDuration=1s", 400, "greater"),
        ("/api/traces?service=a&limit=-1", 400, "limit must be a whole number"),
        ("/api/traces?service=a&start=now", 400, "start must be a whole number"),
        ("/api/traces?service=a&tags=[1]", 400, "JSON object"),
        ('/api/traces?service=a&tags={"a":1}', 400, "JSON object"),
        ('/api/traces?service=a&tags={"a":"%5Cud800"}', 400, "JSON object"),
        ("/api/traces?service=a&tag=plain", 400, "error:true"),
        ("/api/traces/xyz", 400, "not a trace id"),
        ("/api/traces/abc", 404, "trace not found"),
        (f"/api/traces/{trace_id(1)[:16]}{trace_id(2)[16:]}", 404, "trace not found"),
        ("/api/dependencies?endTs=x", 400, "endTs"),
    ],
)
def test_a_bad_request_is_explained_in_jaegers_form(server, path, code, said):
    reply = server.get(path)
    [error] = reply.json()["errors"]
    assert (reply.status, error["code"], reply.json()["data"]) == (code, code, None)
    assert said in error["msg"]
