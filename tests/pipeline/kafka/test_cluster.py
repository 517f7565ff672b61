"""Three real brokers with Kafka's default settings, of which one dies and stays dead."""

import os
import sys
import time
import uuid
from contextlib import closing
from itertools import pairwise

import pytest
from kafka import KafkaAdminClient
from kafka.partitioner import murmur2

import gputrail
from deploy import local_kafka
from gputrail.pipeline.kafka.topics import GROUP_PREFIX
from gputrail.sinks.storage.delta import DeltaStore
from tests.support import otlp
from tests.support.live import start_daemon, terminate, wait_for_spans
from tests.support.missing import missing
from tests.support.topics import topic_configs
from tests.support.workspace import GPUTRAIL, wait_until

pytestmark = pytest.mark.heavy

TOPIC = "otlp_spans"

# About 2,000 ranges a second, until its input ends. It prints how many there were.
JOB = """
    import select
    gputrail.start()
    count = 0
    while not select.select([sys.stdin], [], [], 0.01)[0]:
        for _ in range(20):
            with gputrail.range("work", tag=count): count += 1
    print(count)
"""


@pytest.fixture
def cluster(workspace, monkeypatch):
    if reason := local_kafka.missing_tool():
        missing(reason)
    brokers = local_kafka.start_cluster(workspace.folder / "kafka")
    monkeypatch.setenv("GPUTRAIL_KAFKA", ",".join(each.address() for each in brokers.values()))
    yield brokers
    for broker in brokers.values():
        broker.kill()


def admin_of(*brokers):
    return closing(KafkaAdminClient(bootstrap_servers=[broker.address() for broker in brokers]))


def newest_by_service(space):
    try:
        return dict(space.stored("select service, max(start_ns) from spans group by 1"))
    except gputrail.GputrailError:  # the store is not made yet
        return {}


def wait_for_events_after(space, time_ns, services):
    def have_come():
        time.sleep(0.5)
        newest = newest_by_service(space)
        return all(newest.get(service, 0) > time_ns for service in services)

    wait_until(have_come, 180)


def test_a_broker_that_is_killed_for_good_in_mid_job_loses_nothing_and_stalls_nobody(
    workspace, cluster
):
    """Two hosts, one under `run` and one with `ship`, and two workers. No setting is changed."""
    job = [sys.executable, workspace.script(JOB)]
    other_host = {"GPUTRAIL_SPOOL": str(workspace.folder / "other-spool")}
    daemons = [workspace.start([*GPUTRAIL, "ingest"]) for _ in range(2)]
    daemons.append(workspace.start([*GPUTRAIL, "ship"], **other_host))
    jobs = {
        "run": workspace.start([*GPUTRAIL, "run", "--service", "run", "--", *job]),
        "ship": workspace.start(job, GPUTRAIL_SERVICE="ship", **other_host),
    }
    wait_for_events_after(workspace, 0, jobs)
    group = GROUP_PREFIX + DeltaStore(workspace.store).id
    with admin_of(*cluster.values()) as admin:
        for topic in admin.describe_topics([TOPIC, f"{TOPIC}_control"]):
            assert {len(each["replica_nodes"]) for each in topic["partitions"]} == {3}
            assert topic_configs(admin, topic["name"])["min.insync.replicas"] == "2"
        wait_until(lambda: len(admin.describe_groups([group])[group]["members"]) == 2)
        # It leads a third of the partitions, and the workers' group too.
        victim = admin._manager.run(admin._find_coordinator_id, group)

    cluster[victim].kill()
    wait_for_events_after(workspace, time.time_ns() + 10**9, jobs)
    assert gputrail.capture("ship", 0.2, wait=10).answers != ()
    recorded = {}
    for service, process in jobs.items():
        recorded[service] = int(process.communicate("", 120)[0])
        assert process.returncode == 0
    terminate(daemons.pop())
    ended = "select count(*) from processes where ended = 'stopped'"
    work = "select count(*) from spans where name = 'work'"
    wanted = [(2,), (sum(recorded.values()),)]
    wait_until(
        lambda: time.sleep(0.5) or workspace.stored(ended) + workspace.stored(work) == wanted, 120
    )
    for worker in daemons:
        terminate(worker)

    tags = "select service, count(distinct attributes) from spans where name = 'work' group by 1"
    assert dict(workspace.stored(tags)) == recorded
    assert workspace.stored("from losses") == []
    arrivals = "select list_sort(list(distinct arrived_ns)) from _batches group by process"
    pauses_ns = [b - a for (times,) in workspace.stored(arrivals) for a, b in pairwise(times)]
    print(f"{sum(recorded.values()):,} events; longest pause {max(pauses_ns) / 1e9:.1f} s")


def test_partitions_that_take_no_writes_hold_up_no_others(workspace, cluster, monkeypatch):
    """Topics with one replica, as the first release made them, and then with too few in sync."""
    monkeypatch.setenv("GPUTRAIL_KAFKA_TIMEOUT_SECONDS", "5")
    with admin_of(*cluster.values()) as admin:
        layouts = {TOPIC: {0: [1], 1: [2], 2: [3], 3: [1]}, f"{TOPIC}_control": {0: [1]}}
        topics = {name: {"assignments": layout} for name, layout in layouts.items()}
        admin.create_topics(topics, wait_for_metadata=True)
    shipper, worker = start_daemon(workspace, "ship"), start_daemon(workspace, "ingest")

    def send_to_each(*partitions):
        """Batches whose keys have these partitions as their own."""
        for partition in partitions:
            folder = workspace.folder / process_on(partition, of=4)
            folder.mkdir()
            span = otlp.span("sent")
            span.span_id = os.urandom(8)
            (folder / f"{0:012}.otlp").write_bytes(otlp.message([span]))
            folder.rename(workspace.spool / folder.name)

    wait_until(workspace.spool.exists)
    send_to_each(0, 1, 2, 3)
    wait_for_spans(workspace, 4, shipper, worker)
    cluster[1].kill()
    send_to_each(0, 1, 2, 3)  # before the cluster knows
    wait_for_spans(workspace, 8, shipper, worker)
    assert "captures from other hosts cannot reach this one" in wait_until(
        lambda: "partition(s) 0 of" in (line := shipper.stderr.readline()) and line
    )
    terminate(shipper)
    assert "partition(s) 0, 3 of" in terminate(worker)

    # Those that start now are not held up either.
    send_to_each(0, 1, 2, 3)
    workspace.cli("ship", "--once")
    said = workspace.cli("ingest", "--once", expect=1).stderr
    assert ("partition(s) 0, 3 of" in said, "others were ingested" in said) == (True, True)
    assert workspace.stored("select count(*) from spans") == [(12,)]
    found = {row["part"]: row["state"] for row in workspace.cli_json("doctor")}
    assert [found[f"kafka{part}"] for part in ("", "_leaders", "_replicas")] == [
        *("ok", "warning", "warning")
    ]

    # A worker for a new store reads the rest when their broker is back.
    monkeypatch.setattr(workspace, "store", workspace.folder / "second")
    worker = start_daemon(workspace, "ingest", GPUTRAIL_STORE=str(workspace.store))
    wait_for_spans(workspace, 10, worker)
    cluster[1].start()
    wait_for_spans(workspace, 12, worker)
    terminate(worker)
    assert workspace.stored("from losses") == []

    # This partition keeps its leader, and refuses writes.
    monkeypatch.setenv("GPUTRAIL_KAFKA_TOPIC", "strict")
    with admin_of(*cluster.values()) as admin:
        layout = {0: [2, 1], 1: [2, 3], 2: [3, 2], 3: [3, 2]}
        strict = {"assignments": layout, "configs": {"min.insync.replicas": "2"}}
        admin.create_topics({"strict": strict}, wait_for_metadata=True)
    cluster[1].stop()
    send_to_each(0, 1)
    workspace.cli("ship", "--once")
    assert workspace.batches() == []


def process_on(partition, of):
    while (murmur2((process := uuid.uuid4().hex).encode()) & 0x7FFFFFFF) % of != partition:
        pass
    return process
