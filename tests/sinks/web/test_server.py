"""Starting and stopping, the guard, and the pipeline behind the server."""

import base64
import http.client
import shutil
import socket

import pytest
from openapi_spec_validator import validate

from gputrail.pipeline.spool.files import Spool
from tests.support import otlp
from tests.support.server import Server
from tests.support.workspace import wait_until

TOKEN = "0123456789abcdef-é"
PROTOBUF = {"Content-Type": "application/x-protobuf"}


def send(server, name, headers=None):
    body = otlp.message([otlp.span(name)])
    return server.request("POST", "/v1/traces", body, PROTOBUF | (headers or {}))


def names(server):
    return [row["name"] for row in server.sql("select name from spans order by 1").json()]


def test_it_starts_with_no_store_ingests_meanwhile_and_describes_itself(workspace):
    server = Server(workspace)
    assert server.url in server.said
    assert server.get("/healthz").json() == {"status": "ok"}
    assert names(server) == []
    workspace.python("gputrail.start()\nwith gputrail.range('live'): pass")
    assert wait_until(lambda: names(server)) == ["live"]

    description = server.get("/openapi.json").json()
    validate(description)
    assert {"/api/sql", "/v1/traces", "/healthz"} <= set(description["paths"])
    missing = server.get("/nothing")
    assert (missing.status, missing.json()) == (404, {"error": "Not Found. See /openapi.json."})
    assert "default-src 'self'" in missing.headers["Content-Security-Policy"]

    taken = workspace.cli("serve", "--port", server.port, expect=1).stderr
    assert f"cannot listen on 127.0.0.1, port {server.port}" in taken
    assert server.stop().count("\n") == 1


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        (["--bind", "0.0.0.0"], {}, "so it needs a token. Set GPUTRAIL_HTTP_TOKEN"),
        ([], {"GPUTRAIL_HTTP_TOKEN": "short"}, "needs at least 16 characters"),
        (["--allowed-hosts", "http://a/"], {}, "is not a host's name"),
        (["--comm-kernels", "("], {}, "is not a regular expression"),
    ],
)
def test_a_bad_setting_stops_the_start(workspace, flags, variables, message):
    assert message in workspace.cli("serve", "--port", 0, *flags, expect=1, **variables).stderr


def test_other_sites_are_refused_by_host_and_by_origin(workspace):
    server = Server(workspace, "--allowed-hosts", "GPU.example.com, proxy.example")
    ours = [
        f"localhost:{server.port}",
        "[::1]:1",
        "10.1.2.3",
        "gpu.example.com.",
        socket.gethostname(),
    ]
    foreign = ["evil.example", "localhost.evil.example", "127.0.0.1.evil.example:1", "[", ""]
    statuses = [server.get("/openapi.json", {"Host": host}).status for host in ours + foreign]
    assert statuses == [200] * 5 + [403] * 5

    origins = [
        server.url,
        "https://proxy.example",
        "http://evil.example",
        "http://127.0.0.1:1",
        "null",
    ]
    statuses = [send(server, origin, {"Origin": origin}).status for origin in origins]
    assert statuses == [200, 200, 403, 403, 403]
    assert server.sql("select 1", {"Origin": "http://evil.example"}).status == 403
    server.stop()
    assert workspace.sql("select name from spans order by 1") == [(origins[0],), (origins[1],)]


def test_a_token_guards_every_route_but_the_health_check(workspace):
    server = Server(workspace, GPUTRAIL_HTTP_TOKEN=TOKEN + "\n")

    def basic(text):
        return {"Authorization": "Basic " + base64.b64encode(text.encode()).decode()}

    bearer = {"Authorization": f"bearer {TOKEN}".encode()}
    paths = server.get("/openapi.json", bearer).json()["paths"]
    for path in {*paths, "/", "/openapi.json", "/healthz/../api/sql"} - {"/healthz"}:
        assert [server.request(verb, path).status for verb in ("GET", "POST")] == [401, 401]
    assert server.get("/healthz").status == 200
    assert server.get("/").headers["WWW-Authenticate"].startswith("Basic ")

    wrong = [basic(f"{TOKEN}:"), {"Authorization": "Basic !"}, {"Authorization": "Bearer 0123"}]
    given = [bearer, basic(f"anyone:{TOKEN}"), *wrong]
    assert [send(server, "a", headers).status for headers in given] == [200, 200, 401, 401, 401]
    assert TOKEN not in server.stop()


def test_failing_ingest_shows_in_the_health_check_and_recovers(workspace):
    server = Server(workspace)
    log, away = workspace.store / "_delta_log", workspace.folder / "log"
    log.rename(away)
    log.write_text("in the way")
    assert send(server, "kept").status == 200
    wait_until(lambda: server.get("/healthz").status == 503)
    log.unlink()
    shutil.move(away, log)
    wait_until(lambda: server.get("/healthz").status == 200)
    assert wait_until(lambda: names(server)) == ["kept"]
    said = server.stop()
    assert (said.count("ingest is failing"), said.count("ingest works again")) == (1, 1)


def test_another_store_gets_what_is_received_and_not_what_is_recorded(workspace):
    record = "gputrail.start()\nwith gputrail.range('recorded'): pass"
    workspace.python(record), workspace.deliver(), workspace.python(record)
    server = Server(workspace, "--store", workspace.folder / "other")
    assert send(server, "received").status == 200
    assert wait_until(lambda: names(server)) == ["received"]
    assert f"{workspace.store}, and they are left alone" in server.stop()

    other = "--store", workspace.folder / "other"
    server = Server(workspace, *other, "--commit-seconds", 240)
    assert send(server, "then killed").status == 200
    server.process.kill(), server.process.wait()
    assert len(workspace.cli_json("sql", "select name from spans", *other)) == 2
    assert workspace.sql("select name from spans") == [("recorded",)] * 2


def test_it_leaves_what_is_for_a_topic_and_goes_on_while_another_reader_is_stuck(workspace):
    server = Server(workspace)
    spool = Spool(workspace.spool)
    record = "gputrail.start()\nwith gputrail.range('for Kafka'): pass"
    workspace.python(record, GPUTRAIL_KAFKA=workspace.dead_address())
    left = spool.waiting()
    with spool.reader_lock():
        assert send(server, "received").status == 200
        assert wait_until(lambda: names(server)) == ["received"]
        server.stop()
    assert spool.waiting() == left != []


def test_a_store_that_is_made_anew_is_read_anew(workspace):
    server = Server(workspace)
    for name in ("old", "new"):
        assert send(server, name).status == 200
        wait_until(lambda: server.sql("select name from spans").json() == [{"name": name}])  # noqa: B023
        workspace.store.rename(workspace.folder / name)  # in one step, as the server writes there
    server.stop()


def test_stopping_answers_what_is_under_way_so_that_it_is_tried_again(workspace):
    server = Server(workspace)
    slow, upload = (http.client.HTTPConnection("127.0.0.1", server.port) for _ in range(2))
    slow.request("POST", "/api/sql", '{"query": "select sleep_ms(100_000)"}')
    upload.request("POST", "/v1/traces", b"\n", PROTOBUF | {"Content-Length": "9"})
    assert send(server, "last").status == 200
    server.stop()
    assert [client.getresponse().status for client in (slow, upload)] == [503, 503]
    assert workspace.stored("select name from spans") == [("last",)]


def test_with_kafka_received_spans_go_through_the_topic(kafka):
    server = Server(kafka)
    many = [otlp.span("x" * 1000, start_ns=otlp.EPOCH_NS + n) for n in range(3000)]
    assert server.request("POST", "/v1/traces", otlp.message(many), PROTOBUF).status == 200
    wait_until(lambda: server.sql("select count(*) as n from spans").json() == [{"n": 3000}])
    server.stop()
    kafka.cli("ingest", "--once", "--store", kafka.folder / "second")
    counted = kafka.cli_json(
        "sql", "select count(*) n from spans", "--store", kafka.folder / "second"
    )
    assert counted == [{"n": 3000}]


def test_with_no_broker_it_still_serves_and_keeps_what_it_receives(workspace):
    server = Server(workspace, "--kafka", workspace.dead_address(), "--kafka-timeout-seconds", 1)
    wait_until(lambda: server.get("/healthz").status == 503)
    assert (send(server, "waits").status, names(server)) == (200, [])
    server.stop()
    assert workspace.sql("select name from spans") == [("waits",)]
