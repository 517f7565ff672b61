"""The same spans go to Jaeger 1.31 and to gputrail, which must answer alike."""

import time

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from deploy.local_kafka import free_ports
from tests.support import otlp, peers
from tests.support.server import Server
from tests.support.workspace import wait_until

pytestmark = pytest.mark.heavy

# All that it listens on. By default each is on every interface.
LISTENERS = [
    "query.http-server.host-port",
    "collector.zipkin.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "query.grpc-server.host-port",
    "admin.http.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
]
START_US = (int(time.time()) - 600) * 10**6


def zipkin_spans():
    for n in range(1, 4):
        both = {"traceId": f"f{n:031x}", "timestamp": START_US + n * 20 * 10**6}
        yield both | {
            "id": f"{1:016x}",
            "name": "get",
            "kind": "SERVER",
            "duration": n * 1000,
            "localEndpoint": {"serviceName": "front"},
            "tags": {"user": f"u{n % 2}"},
            "annotations": [{"timestamp": both["timestamp"] + 5, "value": "retry"}],
        }
        yield both | {
            "id": f"{2:016x}",
            "parentId": f"{1:016x}",
            "name": f"infer{n % 2}",
            "timestamp": both["timestamp"] + 10,
            "duration": 400,
            "localEndpoint": {"serviceName": "back"},
        }


def as_otlp(zipkin):
    span = otlp.span(zipkin["name"], zipkin["duration"] * 1000, zipkin["timestamp"] * 1000)
    span.trace_id, span.span_id = bytes.fromhex(zipkin["traceId"]), bytes.fromhex(zipkin["id"])
    span.parent_span_id = bytes.fromhex(zipkin.get("parentId", ""))
    span.kind = Span.SPAN_KIND_SERVER if "kind" in zipkin else Span.SPAN_KIND_UNSPECIFIED
    span.attributes.extend(otlp.key_values(zipkin.get("tags", {})))
    for note in zipkin.get("annotations", []):
        span.events.add(name=note["value"], time_unix_nano=note["timestamp"] * 1000)
    return otlp.message([span], {"service.name": zipkin["localEndpoint"]["serviceName"]})


def plain(value):
    """Without order, the tags that either adds of its own, and the wording of errors."""
    if isinstance(value, list):
        own = ("gputrail.", "internal.", "component")
        kept = [v for v in value if not (isinstance(v, dict) and v.get("key", "").startswith(own))]
        return sorted(map(plain, kept), key=repr)
    if isinstance(value, dict):
        return {k: type(v) if k == "msg" else plain(v) for k, v in sorted(value.items())}
    return value


def test_each_route_answers_as_jaegers_does(workspace, jaeger):
    ports = free_ports(len(LISTENERS))
    flags = [f"--{name}=127.0.0.1:{port}" for name, port in zip(LISTENERS, ports, strict=True)]
    query, zipkin, collector = ports[:3]
    flags.append(f"--reporter.grpc.host-port=127.0.0.1:{collector}")
    # It would send traces of itself to the default agent's port, which is not ours.
    quiet = ["env", "JAEGER_DISABLED=true", "JAEGER_AGENT_HOST=127.0.0.1"]
    quiet.append(f"JAEGER_AGENT_PORT={ports[8]}")
    peers.start(workspace, [*quiet, jaeger, *flags], query, "/api/services")

    spans = list(zipkin_spans())
    for count, span in enumerate(spans):  # one by one, as it numbers processes by arrival
        assert peers.call(zipkin, "/api/v2/spans", [span])[0] == 202
        path = f"/api/traces/{span['traceId']}"
        wait_until(
            lambda path=path, wanted=count % 2 + 1: any(
                len(trace["spans"]) == wanted for trace in peers.call(query, path)[1]["data"] or ()
            )
        )
    workspace.send(*map(as_otlp, spans))
    workspace.deliver()
    server = Server(workspace)

    end_ms = START_US // 1000 + 100_000
    for path, parameters, size in [
        ("services", {}, 2),
        ("services/back/operations", {}, 2),
        ("services/nobody/operations", {}, 0),
        ("traces", {"service": "front"}, 3),
        ("traces", {"service": "front", "limit": 2}, 2),
        ("traces", {"service": "back", "operation": "infer1"}, 2),
        ("traces", {"service": "front", "tags": '{"user":"u0","span.kind":"server"}'}, 1),
        ("traces", {"service": "front", "minDuration": "1.5ms", "maxDuration": "2000us"}, 1),
        ("traces", {"service": "front", "start": START_US, "end": START_US + 40 * 10**6}, 2),
        ("traces", {"service": "nobody"}, 0),
        ("traces", {}, 0),
        ("traces", {"service": "front", "minDuration": "soon"}, 0),
        ("traces", {"service": "front", "tags": "user=u0"}, 0),
        (f"traces/{spans[0]['traceId']}", {}, 1),
        ("traces/abc", {}, 0),
        ("traces/xyz", {}, 0),
        ("dependencies", {"endTs": end_ms, "lookback": 200_000}, 1),
        ("dependencies", {"endTs": end_ms, "lookback": 1}, 0),
    ]:
        theirs, ours = (peers.call(p, f"/api/{path}", **parameters) for p in (query, server.port))
        if ours[1]["data"] == [] and theirs[1]["data"] is None:
            theirs[1]["data"] = []  # Go's empty list; Grafana takes either
        assert (ours[0], plain(ours[1])) == (theirs[0], plain(theirs[1])), (path, parameters)
        assert len(ours[1]["data"] or ()) == size
