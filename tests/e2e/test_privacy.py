"""Files are private, and no secret reaches output, the spool or the store: docs/privacy.md."""

import base64
import logging
import os
import sys
import traceback

import pytest

import gputrail
from gputrail.app.ingest import ingest
from gputrail.pipeline.spool.files import Spool
from gputrail.schemas.config.settings import (
    DECLARED,
    is_secret,
    load_settings,
    variable_of,
)
from tests.pipeline.kafka.test_kafka import security
from tests.producers.captures.topology.conftest import serving  # noqa: F401
from tests.support import nvidia, otlp, traces
from tests.support.leaks import holding, open_to_others
from tests.support.secure_broker import PASSWORD, USER
from tests.support.server import Server
from tests.support.workers import TRAINER, WORKER, start_asking, start_workers, wait_for_running
from tests.support.workspace import GPUTRAIL, wait_until

SECRET = "planted-secret-5e0c71a9"
LABEL = "planted-b83d44f2-label"  # which is meant to be stored, and shows that a search works
PLANTED = {"A_TOKEN": SECRET, SECRET.replace("-", "_"): "1"}
LABELLED = {"OTEL_RESOURCE_ATTRIBUTES": f"team={LABEL}"}


@pytest.fixture
def careless_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def move(workspace, monkeypatch, parent):
    workspace.spool, workspace.store = parent / "state/spool", parent / "data/store"
    monkeypatch.setenv("GPUTRAIL_SPOOL", str(workspace.spool))
    monkeypatch.setenv("GPUTRAIL_STORE", str(workspace.store))


def said(*finished):
    return "".join(done.stdout + done.stderr for done in finished)


def test_a_recording_and_its_store_are_private(workspace, monkeypatch, careless_umask):
    move(workspace, monkeypatch, new := workspace.folder / "new")
    assert gputrail.start()
    gputrail.mark("m"), gputrail.flush()
    assert {"rings", "lock", "000000000000.otlp"} <= {p.name for p in workspace.spool.glob("*/*")}
    assert open_to_others(new) == {}
    assert workspace.one("select name from spans") == "m"
    assert open_to_others(new) == {}

    (new / "not ours").touch()
    assert open_to_others(new) == {str(new / "not ours"): "-rw-rw-rw-"}


@pytest.mark.heavy
@pytest.mark.parametrize("first", [["run", "--", "true"], ["ship", "--once"]], ids=lambda c: c[0])
def test_whoever_makes_the_spool_makes_it_private(workspace, monkeypatch, careless_umask, first):
    move(workspace, monkeypatch, new := workspace.folder / "new")
    nowhere = {"GPUTRAIL_KAFKA": workspace.dead_address(), "GPUTRAIL_KAFKA_TIMEOUT_SECONDS": "1"}
    workspace.cli(*first, expect=None, **nowhere if first[0] == "ship" else {})
    assert workspace.spool.is_dir()
    assert open_to_others(new) == {}


@pytest.mark.heavy
def test_what_each_command_adds_is_private(workspace, monkeypatch, careless_umask):
    move(workspace, monkeypatch, new := workspace.folder / "new")
    server = Server(workspace)
    protobuf = {"Content-Type": "application/x-protobuf"}
    message = otlp.message([otlp.span("sent")])
    assert server.request("POST", "/v1/traces", message, protobuf).status == 200
    start_workers(workspace, 0)
    asking = start_asking(workspace, "--duration", 600, "--wait", 60)
    wait_for_running(workspace.spool, 1)
    # As far as the log's first checkpoint, which delta-rs writes.
    for _ in range(50):
        gputrail.start(), gputrail.mark("m"), workspace.deliver()
    Spool(workspace.spool).warn_recorders("the broker is down")
    assert server.get("/metrics").status == 200
    server.stop()
    workspace.cli("import", traces.write(workspace.folder / "t.json", traces.pytorch_trace()))
    workspace.cli("maintain")

    made = {path.suffix or path.name for path in new.rglob("*")}
    assert made >= {".request", ".json", ".parquet", "rings", "_last_checkpoint", "_maintenance"}
    assert open_to_others(new) == {}
    assert asking.poll() is None


def assert_only_the_label_is_in(folder):
    assert holding(LABEL, folder)
    assert holding("5e0c71a9", folder) == []  # the secret as a value and as a name


def test_the_environment_and_the_arguments_are_not_recorded(workspace):
    job = workspace.script("""
        gputrail.start()
        with gputrail.range("open"):
            try:
                with gputrail.range("fails"): raise KeyError(os.environ["A_TOKEN"])
            except KeyError:
                gputrail.flush(), gputrail.mark("late"), os._exit(0)
    """)
    done = workspace.run([sys.executable, job, "--token", SECRET], **PLANTED | LABELLED)
    assert SECRET not in said(done)
    assert {"rings", "lock"} < {file.name for file in holding(LABEL, workspace.spool)}
    assert_only_the_label_is_in(workspace.spool)
    assert workspace.one("select status_message from spans where name = 'fails'") == "KeyError"
    assert_only_the_label_is_in(workspace.store)


@pytest.mark.heavy
def test_nor_are_they_under_run_on_a_gpu_and_in_a_capture(workspace):
    opening = """
    from tests.support.cuda import gpu
    token = os.environ["A_TOKEN"]
    gpu.initialise(), gpu.launch()"""
    (worker,) = start_workers(
        workspace,
        0,
        source=opening + WORKER,
        under=[*GPUTRAIL, "run", "--", "env", f"ANOTHER={SECRET}"],
        **PLANTED | LABELLED | nvidia.on_stand_ins(),
    )
    wait_until(lambda: holding(LABEL, workspace.spool))
    assert_only_the_label_is_in(workspace.spool)
    every = "--step", "--kernel", "--extended", "--gpu", "--sample"
    capture = workspace.cli(*TRAINER, *every, "--duration", 1, "--wait", 60, **PLANTED)
    worker.stdin.close()
    assert worker.wait(60) == 0
    assert holding("5e0c71a9", workspace.spool) == []  # `run` has taken its batches to the store
    assert workspace.one("select count(*) from hot_functions where function = 'planted'") == 1
    assert workspace.stored("select count(*) from spans where kind = 'kernel'") == [(1,)]
    assert_only_the_label_is_in(workspace.store)
    assert SECRET not in said(capture) + worker.stdout.read() + worker.stderr.read()


@pytest.mark.heavy
def test_a_topology_keeps_its_environment_and_its_key(serving, workspace):  # noqa: F811
    serving.engine("vllm").replica |= {
        "environment": {"HF_TOKEN": SECRET},
        "api_key_variable": "STAND_IN_KEY",
    }
    done = workspace.cli(*serving.arguments(version=LABEL), STAND_IN_KEY=SECRET, **PLANTED)
    assert SECRET not in said(done)
    assert_only_the_label_is_in(workspace.store)


@pytest.mark.heavy
@pytest.mark.parametrize("password", [PASSWORD, SECRET], ids=["right", "wrong"])
def test_the_brokers_password_is_never_shown_or_stored(kafka, broker, password):
    login = security(broker, "SASL_PLAINTEXT") | LABELLED
    status = int(password != PASSWORD)
    login["GPUTRAIL_KAFKA_SASL_PASSWORD"] = password
    login["GPUTRAIL_KAFKA_TIMEOUT_SECONDS"] = "2" if status else "60"
    kafka.python("gputrail.start(); gputrail.mark('m')", **login)
    commands = [["ship", "--once"], ["doctor"] if status else ["ingest", "--once"]]
    output = said(*(kafka.cli("--verbose", *words, expect=status, **login) for words in commands))
    assert broker.address("SASL_PLAINTEXT") in output
    assert password not in output
    assert holding(LABEL, kafka.spool, kafka.store)
    assert holding(password, kafka.spool, kafka.store) == []


@pytest.mark.heavy
def test_nor_does_it_reach_the_debug_log_of_a_program(kafka, broker, monkeypatch, caplog):
    for name, value in security(broker, "SASL_PLAINTEXT").items():
        monkeypatch.setenv(name, value)
    caplog.set_level(logging.NOTSET, "kafka")
    caplog.set_level(logging.DEBUG)
    ingest(load_settings(), once=True)
    assert any(record.name.startswith("kafka.") for record in caplog.records)
    assert PASSWORD not in caplog.text


@pytest.mark.heavy
def test_the_servers_token_is_never_shown_or_stored(workspace):
    server = Server(workspace, GPUTRAIL_HTTP_TOKEN=SECRET)
    basic = base64.b64encode(f"me:{SECRET}".encode()).decode()
    message, replies = otlp.message([otlp.span(LABEL)]), []
    for login, body in [
        (f"Bearer {SECRET}", message),
        (f"Basic {basic}", b"not OTLP"),
        (f"Bearer {SECRET}-mistyped", message),
    ]:
        headers = {"Authorization": login, "Content-Type": "application/x-protobuf"}
        replies.append(server.request("POST", "/v1/traces", body, headers))
    replies.append(server.get("/metrics", token=SECRET))
    replies.append(server.get("/metrics", {"Authorization": f"Bearer {SECRET}"}))
    assert [reply.status for reply in replies] == [200, 400, 401, 401, 200]
    output = server.stop() + "".join(reply.body.decode("latin-1") for reply in replies)
    workspace.deliver()
    assert (SECRET in output, basic in output) == (False, False)
    assert_only_the_label_is_in(workspace.store)
    assert holding(basic, workspace.store, workspace.spool) == []


@pytest.mark.parametrize("name", [*filter(is_secret, DECLARED)])
def test_settings_do_not_show_a_secret(name, monkeypatch):
    monkeypatch.setenv(variable_of(name), SECRET)
    settings = load_settings()
    assert getattr(settings, name).text == SECRET
    assert SECRET not in f"{settings} {settings!r} {vars(settings)}"


def test_each_setting_that_is_named_like_a_secret_is_one():
    named = [n for n in DECLARED if n.endswith(("password", "token", "secret"))]
    assert named
    assert all(map(is_secret, named))


@pytest.mark.parametrize(
    "given",
    [
        {"kafka": f"{USER}:{SECRET}@127.0.0.1:9092"},
        {"kafka": f"{SECRET}@127.0.0.1:9092"},
        {"kafka": f"sasl_ssl://{USER}:{SECRET},x@127.0.0.1"},
        {"kafka": f"kafka://127.0.0.1:9092?password={SECRET}"},
        {"store": f"https://{USER}:{SECRET}@127.0.0.1/store"},
        {"spool": f"https://127.0.0.1/spool?token={SECRET}"},
        {"http_allowed_hosts": f"https://{USER}:{SECRET}@localhost"},
        {"kafka_security_protocol": "SASL_SSL", "kafka_sasl_password": SECRET},
    ],
    ids=lambda given: next(iter(given)),
)
def test_a_refused_setting_is_not_repeated(given):
    with pytest.raises(gputrail.GputrailError) as raised:
        load_settings(**given)
    assert SECRET[-6:] not in "".join(traceback.format_exception(raised.value))
