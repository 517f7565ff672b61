"""Mishaps under a live recorder: each shows in `losses` with its events, or changes nothing."""

import signal
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from kafka import KafkaConsumer, TopicPartition

from gputrail.app.ship import ship
from gputrail.pipeline.kafka.topics import Admin
from gputrail.schemas.config.settings import load_settings
from tests.support.live import Program, start_daemon, terminate, wait_for_spans
from tests.support.workspace import wait_until

YEAR_SECONDS = 365 * 86400


def topic_offsets(which):
    settings = load_settings()
    partitions = [TopicPartition(settings.kafka_topic, number) for number in range(3)]
    with closing(KafkaConsumer(bootstrap_servers=settings.kafka)) as consumer:
        return getattr(consumer, which)(partitions)


@pytest.mark.heavy
@pytest.mark.parametrize("worker_runs", [False, True])
def test_expired_batches_of_a_recorder_are_a_gap_with_their_events(kafka, admin, worker_runs):
    program = Program(kafka)
    program.record(100)
    kafka.deliver()
    if worker_runs:
        worker = start_daemon(kafka, "ingest")
        program.record(20)
        ship(load_settings(), once=True)
        wait_for_spans(kafka, 120, worker)
        worker.send_signal(signal.SIGSTOP)
        program.record(0)  # the fetch that it left waiting takes this heartbeat
        ship(load_settings(), once=True)
    program.record(30), program.record(40)
    ship(load_settings(), once=True)
    admin.delete_records(topic_offsets("end_offsets"))
    program.record(5), program.end()
    ship(load_settings(), once=True)
    if worker_runs:
        worker.send_signal(signal.SIGCONT)
        wait_for_spans(kafka, program.recorded - 70, worker)
        terminate(worker)

    assert kafka.one("select count(*) from spans") == program.recorded - 70
    gap, expired = kafka.stored("select reason, events, batches from losses order by 1")
    assert (gap[:2], expired) == (("gap", 70), ("offsets_expired", None, gap[2]))


@pytest.mark.heavy
def test_daemons_follow_a_recreated_topic_and_what_it_held_unread_is_a_gap(kafka, admin):
    name = load_settings().kafka_topic
    shipper, worker = start_daemon(kafka, "ship"), start_daemon(kafka, "ingest")
    program = Program(kafka)

    def recreate():
        with closing(Admin(load_settings())) as ours:
            old = ours.topic()
            admin.delete_topics([name])
            wait_until(lambda: ours.topic().id != old.id)  # which makes one that is missing

    for _ in range(5):
        program.record(20)
    wait_for_spans(kafka, 100, shipper, worker)
    recreate()
    program.record(7)
    wait_for_spans(kafka, 107, shipper, worker)
    terminate(worker)

    program.record(50)
    wait_until(lambda: not kafka.batches())
    recreate()
    program.record(3), program.end()
    wait_until(lambda: not kafka.batches(), 120)
    terminate(shipper)
    assert kafka.one("select count(*) from spans") == program.recorded - 50
    assert kafka.stored("select reason, events from losses order by 1") == [
        ("gap", 50),
        ("topic_recreated", None),
    ]


@pytest.mark.heavy
@pytest.mark.parametrize("end", ["stops", "is killed"])
def test_a_filling_spool_keeps_the_totals_and_takes_raw_events_again_once_drained(space, end):
    program = Program(space, GPUTRAIL_SPOOL_BYTES="1MB")
    assert all(program.record(2000) for _ in range(12))

    def newest_is_raw():
        program.record(1)
        newest = "select max((attributes->>'tag')::int) from spans where not folded"
        return space.one(newest) == program.recorded

    wait_until(newest_is_raw)
    last = program.recorded
    if end == "stops":
        program.end()
    else:
        program.process.kill(), program.process.wait()

    assert space.one("select execution_count from node_stats where name = 'work'") == last
    stored, tags = space.one("select count(*), count(distinct attributes) from spans")
    assert (tags == stored < last, space.stored("from losses")) == (True, [])


class Clock:
    """The wall clock of the processes that are given `variables`."""

    def __init__(self, library, link):
        self.variables = {"LD_PRELOAD": str(library), "CLOCK_SHIFT": str(link)}
        self._link = link

    def shift(self, seconds):
        new = self._link.with_suffix(".new")
        new.symlink_to(str(seconds))
        new.replace(self._link)


@pytest.fixture
def clock(tmp_path):
    library, source = tmp_path / "clock.so", Path(__file__).with_name("shifted_clock.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return Clock(library, tmp_path / "shift")


def test_a_recorders_clock_that_jumps_moves_its_times_and_no_count_or_duration(workspace, clock):
    program = Program(workspace, **clock.variables)
    for years in (0, 1, -1, 0):
        clock.shift(years * YEAR_SECONDS)
        program.record(0)  # the drain thread sees the jump
        program.record(100)
    program.end()

    years = f"round((start_ns / 1e9 - epoch(now())) / {YEAR_SECONDS})::int"
    assert workspace.sql(
        f"select {years}, count(*) from spans where name = 'work' group by 1 order by 1"
    ) == [(-1, 100), (0, 200), (1, 100)]
    assert workspace.stored(
        "select name, execution_count, min_time_ns >= 0 and max_time_ns < 300e9 from node_stats"
        " order by 1"
    ) == [("job", 1, True), ("work", 400, True)]
    assert workspace.stored("select ended, events_stored from processes") == [("stopped", 401)]
    assert workspace.stored("from losses") == []


@pytest.mark.heavy
def test_daemons_whose_clock_jumps_lose_nothing(space, clock):
    commands = ["ingest", "ship"] if load_settings().kafka else ["ingest"]
    daemons = [start_daemon(space, command, **clock.variables) for command in commands]
    program = Program(space, **clock.variables)
    for years in (0, 2, -2, 0):
        clock.shift(years * YEAR_SECONDS)
        program.record(100)
        wait_for_spans(space, program.recorded, *daemons)
    program.end()
    wait_for_spans(space, 401, *daemons)
    for daemon in daemons:
        assert "Trying again" not in terminate(daemon)
    assert space.stored("from losses") == space.stored("from expired") == []
    assert "agree on 401 events" in space.cli("verify").stdout


@pytest.mark.heavy
def test_kafka_does_not_age_a_batch_by_its_shippers_clock(kafka, clock):
    """Or a host that is a week behind would have its batches deleted as they arrive."""
    kafka.python("gputrail.start()")
    clock.shift(-YEAR_SECONDS)
    kafka.cli("ship", "--once", **clock.variables)
    settings = load_settings()
    with closing(KafkaConsumer(bootstrap_servers=settings.kafka)) as consumer:
        ends = topic_offsets("end_offsets")
        a_day_ago_ms = int(kafka.folder.stat().st_mtime - 86400) * 1000
        found = consumer.offsets_for_times({p: a_day_ago_ms for p in ends if ends[p]})
    assert [first and first.offset for first in found.values()] == [0]


@pytest.mark.heavy
def test_a_topic_that_refuses_a_fast_clock_is_explained_and_the_batches_wait(kafka, admin, clock):
    admin.create_topics({load_settings().kafka_topic: {}}, wait_for_metadata=True)
    kafka.python("gputrail.start(); gputrail.mark('kept')")
    clock.shift(YEAR_SECONDS)
    (line,) = kafka.cli("ship", "--once", expect=1, **clock.variables).stderr.splitlines()
    assert ("clock" in line, "LogAppendTime" in line) == (True, True)
    assert kafka.sql("select name from spans") == [("kept",)]
