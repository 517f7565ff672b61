"""Captures through a real broker. The workers have spools of their own, as other hosts would."""

import json
import os
import signal
import threading
from contextlib import closing, contextmanager

import pytest
from kafka import KafkaAdminClient, KafkaProducer
from kafka.admin import (
    ACL,
    ACLOperation,
    ACLPermissionType,
    ResourcePattern,
    ResourceType,
)

import gputrail
from deploy.local_kafka import Broker, free_ports
from gputrail.app import capture_request, ship
from gputrail.pipeline.captures import control
from gputrail.pipeline.captures.control import Answers, ControlTopic
from gputrail.pipeline.captures.mailbox import Mailbox
from gputrail.pipeline.captures.relay import Relay
from gputrail.pipeline.kafka.shipper import Shipper
from gputrail.pipeline.spool.destinations import Destination
from gputrail.pipeline.spool.files import Spool
from gputrail.schemas.config.settings import load_settings
from gputrail.schemas.models.capture_requests import Request
from tests.support.server import Server
from tests.support.workers import (
    TRAINER,
    left_in,
    start_asking,
    start_workers,
    statuses,
    wait_for_running,
)
from tests.support.workspace import GPUTRAIL, wait_until


def request(number, wait_seconds=60):
    opts = gputrail.TraceOpts(duration=1)
    return Request(capture=f"{number:016x}", opts=opts, service="nobody", wait_seconds=wait_seconds)


def wait_for_relays(*spools):
    """Until each has put a request for nobody in its spool."""
    with closing(ControlTopic(load_settings(), ())) as topic:
        wait_until(lambda: topic.send(request(1)) or all(map(left_in, spools)))
        topic.send(control.Withdrawal(capture=request(1).capture))
    wait_until(lambda: not any(map(left_in, spools)))


@pytest.fixture
def hosts(kafka):
    spools = [kafka.folder / "first", kafka.folder / "second"]
    yield spools
    kafka.clean_up()
    for spool in spools:
        Spool(spool).recover()


@pytest.mark.heavy
def test_a_capture_reaches_two_hosts_and_its_events_the_store(kafka, hosts):
    """One has `gputrail run`, and the other a server, which is also the worker."""
    first, second = map(str, hosts)
    (run,) = start_workers(kafka, 0, under=[*GPUTRAIL, "run", "--"], GPUTRAIL_SPOOL=first)
    start_workers(kafka, 1, GPUTRAIL_SPOOL=second)
    Server(kafka, "--spool", second)
    wait_for_relays(*hosts)
    wait_until(lambda: kafka.stored("select count(*) from processes") == [(2,)])

    result = gputrail.capture("trainer", 0.5, ranks=[0, 1], step=True, wait=60)
    assert (result.complete, result.stored, len(result.answers)) == (True, True, 2)
    assert kafka.stored(
        "select distinct rank from capture_steps where capture_id = ? order by 1", result.capture_id
    ) == [(0,), (1,)]
    wait_until(lambda: not any(map(left_in, hosts)))
    assert not kafka.spool.exists()
    run.communicate("")
    assert run.returncode == 0


@pytest.mark.heavy
def test_an_overlap_and_deaths_come_back_and_a_new_shipper_takes_over(kafka, hosts):
    first, second = map(str, hosts)
    (under_run,) = start_workers(kafka, 0, under=[*GPUTRAIL, "run", "--"], GPUTRAIL_SPOOL=first)
    (beside,) = start_workers(kafka, 1, GPUTRAIL_SPOOL=second)
    shipper = kafka.start_cli("ship", GPUTRAIL_SPOOL=second)
    wait_for_relays(*hosts)
    both = ["--rank", 0, "--rank", 1, "--wait", 60]
    asker = start_asking(kafka, "--duration", 600, "--step", *both)
    for spool in hosts:
        wait_for_running(spool, 1)
    assert "2 busy" in kafka.cli(*TRAINER, "--duration", 1, *both, expect=1).stderr

    shipper.kill()
    kafka.start_cli("ship", GPUTRAIL_SPOOL=second)
    beside.kill()
    os.kill(under_run.worker_pid, signal.SIGKILL)
    output, errors = asker.communicate(timeout=120)
    assert (asker.returncode, statuses(output)) == (3, {0: "died", 1: "died"})
    assert (
        f"where the store is: gputrail capture --id {json.loads(output)[0]['capture_id']}" in errors
    )


@pytest.mark.heavy
def test_a_host_that_goes_quiet_and_a_fleet_with_no_shipper_are_reported(kafka, hosts, monkeypatch):
    start_workers(kafka, 0, GPUTRAIL_SPOOL=str(hosts[0]))
    with pytest.raises(gputrail.GputrailError, match="No shipper relayed"):
        gputrail.capture("trainer", 1, wait=0.1)
    shipper = kafka.start_cli("ship", "--spool", hosts[0])
    wait_for_relays(hosts[0])
    with pytest.raises(gputrail.GputrailError, match=r"no live process.*reached 1 host"):
        gputrail.capture("other", 1)

    monkeypatch.setattr(capture_request, "_QUIET_SECONDS", 1)
    result = gputrail.capture(
        "trainer", 600, ranks=[0], wait=60, progress=lambda got, _: got and shipper.kill()
    )
    assert [(a.status, "shipper" in a.detail) for a in result.answers] == [("lost", True)]


@contextmanager
def running(relay):
    stopping = threading.Event()
    thread = threading.Thread(target=relay.run, args=[stopping])
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def test_only_fresh_and_readable_requests_are_relayed(kafka, monkeypatch, caplog):
    """No message has a time in it that counts: those that are stamped are years off."""
    settings = load_settings()
    with (
        closing(ControlTopic(settings, [Answers])) as topic,
        closing(KafkaProducer(bootstrap_servers=settings.kafka)) as producer,
    ):

        def send(value, key=b"request", timestamp_ms=None):
            text = json.dumps(value).encode() if isinstance(value, dict) else value
            producer.send(settings.control_topic, text, key, timestamp_ms=timestamp_ms).get(30)

        topic.send(request(1))  # before the shipper's start
        with closing(Relay(Mailbox(Spool(kafka.spool)), settings)) as relay:
            topic.send(request(2, wait_seconds=30))  # while it is suspended for 40 s
            now = control._now
            monkeypatch.setattr(control, "_now", lambda: now() + 40)
            good = {"format": 1} | request(3).model_dump(mode="json")
            send(good | {"format": 2})
            for junk in (None, b"\xff", b"[]", b"[" * 100_000, {}, good | {"capture": "../x"}):
                send(junk)
            send(good, key=None)
            send(good | {"capture": f"{4:016x}"}, timestamp_ms=1)
            with running(relay):
                (receipt, _), *_ = wait_until(lambda: list(topic.receive(0.2)))
    assert receipt.capture == f"{4:016x}"
    assert [file.name for file in left_in(kafka.spool)] == [f"{4:016x}.request"]
    (warning,) = [r.message for r in caplog.records if r.levelname == "WARNING" and "gpu" in r.name]
    assert "needs a newer gputrail" in warning


@pytest.mark.heavy
def test_shipping_goes_on_where_the_control_topic_is_denied(broker, workspace, monkeypatch):
    ports = dict(zip(["PLAINTEXT", "CONTROLLER"], free_ports(2), strict=True))
    properties = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": "true",
    }
    strict = Broker(workspace.folder / "kafka", ports, properties)
    strict.start()
    try:
        monkeypatch.setenv("GPUTRAIL_KAFKA", strict.address())
        topic = ResourcePattern(ResourceType.TOPIC, "otlp_spans_control")
        with closing(KafkaAdminClient(bootstrap_servers=strict.address())) as admin:
            admin.create_acls([ACL("User:*", "*", ACLOperation.ALL, ACLPermissionType.DENY, topic)])
        shipper = workspace.start_cli("ship")
        said = wait_until(
            lambda: "cannot reach this one" in (line := shipper.stderr.readline()) and line
        )
        assert "Grant this user the topic 'otlp_spans_control'" in said
        workspace.python("gputrail.start(); gputrail.mark('shipped')")
        wait_until(lambda: workspace.batches() == [])
        shipper.send_signal(signal.SIGINT)
        assert shipper.wait(60) == 0
        assert "denied access" in workspace.cli(*TRAINER, "--duration", 1, expect=1).stderr

        start_workers(workspace, 0)
        monkeypatch.setenv("GPUTRAIL_KAFKA_CONTROL_TOPIC", "off")
        assert gputrail.capture("trainer", 0.1, wait=60).complete
    finally:
        strict.stop()


@pytest.mark.heavy
def test_the_shipper_of_run_keeps_its_lock_in_an_outage_and_tries_once_more(
    kafka, monkeypatch, caplog
):
    down = load_settings(kafka=kafka.dead_address(), kafka_timeout_seconds=1)
    tries = [down]
    monkeypatch.setattr(ship, "Shipper", lambda spool, _: Shipper(spool, tries[-1]))
    monkeypatch.setattr(ship, "_LAST_TRY_SECONDS", 60)
    with ship.shipping_meanwhile(load_settings()):
        wait_until(lambda: "sends them later" in caplog.text)
        kafka.python("gputrail.start(); gputrail.mark('late')")
        assert Spool(kafka.spool).is_served(Destination.of(load_settings()))
        tries.append(load_settings())
    assert kafka.batches() == []
