"""Workers that share a store on a real S3 server."""

import json
import re
import signal
import sys
import threading

import pyarrow as pa
import pytest

from gputrail.app.ingest import ingest as ingest_command
from gputrail.app.ship import ship
from gputrail.pipeline.kafka.source import KafkaSource
from gputrail.pipeline.worker import Worker
from gputrail.schemas.config.settings import load_settings
from gputrail.schemas.errors import BrokerError, StoreError
from gputrail.schemas.store import tables
from gputrail.schemas.store.rows import RowKind
from gputrail.sinks.storage.backends.bucket import Bucket
from gputrail.sinks.storage.delta import Advance, DeltaStore
from gputrail.sinks.storage.delta_reader import store_exists
from gputrail.sinks.storage.staging import Staging
from tests import ROOT
from tests.pipeline.maintenance.history import ingest
from tests.support import s3
from tests.support.fleet import Recorder, event
from tests.support.manual import blocks
from tests.support.workspace import GPUTRAIL, wait_until

pytestmark = pytest.mark.heavy

ROW = pa.Table.from_pylist([{"reason": "x"}], tables.REJECTS)

ALLOW_HTTP = {"AWS_ALLOW_HTTP": "true"}

JOB = """
    import select
    gputrail.start("trainer", "v1")
    steps = 0
    while not select.select([sys.stdin], [], [], 0.02)[0]:
        with gputrail.range("step", tag=steps):
            for _ in range(9):
                with gputrail.range("layer"): pass
        steps += 1
    print(steps)
"""

POLARS = """
import json, sys
import polars as pl
rows = pl.scan_delta(sys.argv[1], storage_options=json.loads(sys.argv[2]))
spans = rows.filter(row_kind="spans").group_by("name").agg(pl.len(), pl.sum("duration_ns"))
totals = rows.filter(row_kind="rollups").group_by("name")
totals = totals.agg(pl.sum("execution_count"), pl.sum("total_time_ns"))
print(json.dumps([found.sort("name").collect().rows() for found in (spans, totals)]))
assert not [name for name in sys.modules if name.startswith("gputrail")]
"""


def read_with_polars(workspace, options=None):
    command = [sys.executable, "-c", POLARS, str(workspace.store), json.dumps(options)]
    return json.loads(workspace.run(command).stdout)


def totals(workspace):
    query = "select name, execution_count, total_time_ns from node_stats order by name"
    return [list(row) for row in workspace.stored(query)]


def test_three_workers_share_a_store_with_exact_totals(seaweed, bucket, kafka, monkeypatch):
    """They race to make it. One is killed and one paused, while maintenance runs."""
    monkeypatch.setenv("GPUTRAIL_KAFKA_PARTITIONS", "6")
    ship(load_settings(), once=True)
    command = [*GPUTRAIL, "ingest", "--commit-seconds", "0.5"]
    workers = [bucket.start(command) for _ in range(3)]
    shipper = bucket.start([*GPUTRAIL, "ship"])
    # With so many, the chance that a worker's two partitions get none is about 1 in 10,000.
    jobs = [bucket.start([sys.executable, bucket.script(JOB)]) for _ in range(24)]
    wait_until(lambda: store_exists(bucket.store), 120)
    store = DeltaStore(bucket.store)

    def wait_for_commits(count):
        store.refresh()
        wanted = store.version + count
        wait_until(lambda: store.refresh() or store.version >= wanted, 120)

    wait_for_commits(30)
    workers[0].kill()
    workers[0] = bucket.start(command)
    workers[1].send_signal(signal.SIGSTOP)
    wait_for_commits(5)
    workers[1].send_signal(signal.SIGCONT)
    wait_for_commits(40)
    steps = sum(int(job.communicate()[0]) for job in jobs)
    for process in (shipper, *workers):
        process.terminate()
    said = [process.communicate(timeout=120)[1] for process in workers]
    assert [process.returncode for process in workers] == [0, 0, 0], said
    assert all("ingested" in text and "ingested 0 events" not in text for text in said[1:]), said
    shipper.wait(60)
    bucket.deliver()

    assert [row[:2] for row in totals(bucket)] == [["layer", 9 * steps], ["step", steps]]
    tagged = "select count(distinct (process, attributes)), count(*) from spans where name = 'step'"
    assert bucket.stored(tagged) == [(steps, steps)]
    assert bucket.stored("from losses") == []
    assert f"agree on {10 * steps:,} events" in bucket.cli("verify").stdout
    store.refresh()
    assert any(file.layout for file in store.data_files()), "nothing was compacted"
    assert (
        read_with_polars(bucket, s3.variables(seaweed.endpoint) | ALLOW_HTTP)
        == [totals(bucket)] * 2
    )


def test_polars_reads_a_local_store_before_and_after_compaction(workspace):
    store, recorder = DeltaStore.open_or_create(workspace.store), Recorder()
    for number in range(1, 4):
        ingest(store, recorder.batch(event("range", "a", number), event("kernel", "b", 10)))
    for _ in range(2):
        assert read_with_polars(workspace) == [[["a", 3, 6], ["b", 3, 30]]] * 2
        workspace.cli("maintain")
    shown = workspace.python("".join(blocks(ROOT / "docs" / "s3.md", "python"))).stdout
    assert re.search(r"b\W+3\W+30", shown)


def test_no_commit_is_lost_when_many_race_for_each_version(bucket):
    DeltaStore.open_or_create(bucket.store)

    def commit(name):
        store = DeltaStore(bucket.store)
        for number in range(10):
            with Staging(bucket.store) as staging:
                staging.write(RowKind.REJECTS, ROW)
                store.commit(staging, {name: Advance(number or None, number + 1)}, lambda: True)

    threads = [threading.Thread(target=commit, args=(name,)) for name in "abcd"]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    store = DeltaStore(bucket.store)
    assert (store.version, [store.position(name) for name in "abcd"]) == (40, [10] * 4)
    assert bucket.stored("select count(*) from rejected") == [(40,)]


def test_a_commit_whose_answer_is_lost_counts_once(relay, bucket):
    store, lost = DeltaStore.open_or_create(bucket.store), []

    def lose_the_first(request, status):
        if request.startswith("PUT") and "_delta_log" in request and not lost:
            lost.append(status)
            return 500
        return status

    relay.status_for = lose_the_first
    ingest(store, Recorder().batch(event("range", "a", 7)))
    assert (lost, totals(bucket)) == ([200], [["a", 1, 7]])


@pytest.mark.parametrize("exists", [False, True])
def test_a_server_that_ignores_conditional_writes_is_refused(relay, bucket, exists):
    if exists:
        DeltaStore.open_or_create(bucket.store)
    relay.status_for = lambda request, status: 200 if status == 412 else status
    bucket.send(Recorder().batch(event("range", "a")))
    with pytest.raises(StoreError, match="ignores conditional writes"):
        bucket.deliver()
    assert len(bucket.batches()) == 1
    assert Bucket(bucket.store).data_names() == set()
    assert "ignores conditional writes" in bucket.cli("doctor", expect=None).stdout


def test_a_running_worker_waits_for_the_server(relay, bucket):
    recorder = Recorder()
    worker = bucket.start([*GPUTRAIL, "ingest", "--commit-seconds", "0.2"])
    bucket.send(recorder.batch(event("range", "a", 1)))
    wait_until(lambda: not bucket.batches())
    relay.is_down = True
    bucket.send(recorder.batch(event("range", "a", 2)))
    for line in worker.stderr:
        assert f"{relay.endpoint} does not answer" in line
        if "Trying again" in line:
            break
    relay.is_down = False
    wait_until(lambda: not bucket.batches())
    worker.terminate()
    assert "answers again" in worker.communicate(timeout=60)[1]
    assert (worker.returncode, totals(bucket)) == (0, [["a", 2, 3]])


def test_a_commits_requests_do_not_grow_with_its_partitions_or_the_log(relay, bucket):
    store, counts = DeltaStore.open_or_create(bucket.store), []
    for number in range(20):
        relay.requests.clear()
        advances = {f"p{part}": Advance(number or None, number + 1) for part in range(12)}
        with Staging(bucket.store) as staging:
            staging.write(RowKind.REJECTS, ROW)
            assert store.commit(staging, advances, lambda: True)
        counts.append(len(relay.requests))
    assert counts[-1] <= counts[2] <= 16


def test_a_worker_that_finds_the_broker_back_before_the_server_waits(relay, kafka, monkeypatch):
    stopping, rounds, connect = threading.Event(), [], KafkaSource.__init__
    kafka.send(Recorder().batch(event("range", "a", 7)))

    def connecting(*arguments, **named):
        relay.is_down = len(rounds) == 1
        rounds.append("connects")
        connect(*arguments, **named)

    def keep_up(worker, *_):
        if len(rounds) == 1:
            raise BrokerError("it is gone.")
        wait_until(lambda: worker.run_round() or worker.ingested.events)
        stopping.set()

    monkeypatch.setattr(KafkaSource, "__init__", connecting)
    monkeypatch.setattr(Worker, "keep_up", keep_up)
    assert ingest_command(load_settings(commit_seconds=0.2), once=False, stopping=stopping).events
    assert len(rounds) == 3
