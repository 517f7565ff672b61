"""The commands and the server, on a store on a real S3 server."""

import json
import os
import sys

import pyarrow as pa
import pytest

import gputrail
from gputrail.schemas.store.locations import BucketPath
from gputrail.schemas.store.rows import RowKind
from gputrail.sinks.storage.backends.bucket import Bucket
from gputrail.sinks.storage.delta import DeltaStore
from gputrail.sinks.storage.staging import Staging
from tests.support import s3
from tests.support.fleet import Recorder, Scrape, event
from tests.support.server import Server
from tests.support.workspace import wait_until

pytestmark = pytest.mark.heavy


def fill(workspace, recorder=None, name="a"):
    workspace.send((recorder or Recorder()).batch(event("range", name, 5), event("range", name, 7)))
    workspace.deliver()


def test_recording_import_reports_and_exports(bucket):
    job = bucket.script("with gputrail.range('train'): pass")
    bucket.cli("run", "--service", "live", "--", sys.executable, job)
    trace = bucket.folder / "old.json"
    trace.write_text(json.dumps([{"ph": "X", "name": "x", "ts": 1, "dur": 2, "pid": 1, "tid": 1}]))
    bucket.cli("import", trace)
    assert {row["name"] for row in bucket.cli_json("top")} == {"train", "x"}
    bucket.cli("export", "parquet", "-o", "out")
    with gputrail.open_store(f"{bucket.store}/") as store:
        exported = store.sql(f"select name from '{bucket.folder}/out/spans.parquet'").fetchall()
        assert sorted(exported) == store.sql("select name from spans order by 1").fetchall()
    assert f"ok     {bucket.store}" in bucket.cli("doctor").stdout
    assert "policy" in bucket.cli("maintain", "--share-with", "root", expect=1).stderr
    assert "local path" in bucket.cli("export", "otlp", "-o", "s3://traces/x", expect=1).stderr
    assert not list(bucket.folder.glob("s3*"))


def test_a_store_can_be_a_whole_bucket(seaweed, bucket, monkeypatch):
    name = "certificate-redirect"  # words that errors have too
    seaweed.make_bucket(name)
    monkeypatch.setenv("GPUTRAIL_STORE", f"s3://{name}")
    bucket.store, recorder = BucketPath(name), Recorder()
    fill(bucket, recorder), fill(bucket, recorder)
    assert "6 unused file(s) deleted" in bucket.cli("maintain", "--delete-now").stdout
    assert bucket.stored("select total_time_ns from node_stats") == [(24,)]


def test_keys_that_only_read_are_enough_for_queries(bucket):
    fill(bucket)
    assert "a" in bucket.cli("top", **s3.READER).stdout
    bucket.cli("verify", **s3.READER)
    bucket.send(Recorder().batch(event("range", "b")))
    assert "refused access" in bucket.cli("ingest", "--once", expect=1, **s3.READER).stderr
    assert len(bucket.batches()) == 1


def test_each_mistake_is_named_and_no_key_is_shown(bucket):
    fill(bucket)
    wrong = "wrong-" + "x" * 20
    for variables, said in [
        ({"AWS_SECRET_ACCESS_KEY": wrong}, "refused access with SignatureDoesNotMatch"),
        ({"AWS_SESSION_TOKEN": wrong}, "refused access"),
        ({"GPUTRAIL_STORE": "s3://absent/x", **s3.READER}, "no such bucket"),
        ({"GPUTRAIL_STORE": "s3://traces/absent"}, "there is no store at s3://traces/absent"),
        ({"AWS_ENDPOINT_URL": f"http://{bucket.dead_address()}"}, "does not answer"),
    ]:
        message = bucket.cli("top", expect=1, **variables).stderr
        assert said in message
        assert len(message) < 400
        assert not [secret for secret in (wrong, s3.SECRET) if secret in message]


def test_a_query_fetches_only_what_it_needs_and_only_once(relay, bucket):
    """The file is large enough to be uploaded in parts."""
    store, count = DeltaStore.open_or_create(bucket.store), 20_000
    with Staging(bucket.store) as staging:
        for part in range(10):
            texts = [os.urandom(100).hex() for _ in range(count)]
            rows = {"start_ns": pa.array(range(part * count, (part + 1) * count)), "name": texts}
            staging.write(RowKind.SPANS, pa.table(rows))
        assert store.commit(staging, {}, lambda: True)
    assert any("partNumber=2" in request for request, _ in relay.requests)
    store.refresh()
    [file] = store.data_files()
    file.check(every_page=True)

    def fetched(query):
        relay.requests.clear()
        assert bucket.stored(query) == [(sum(range(count)),)]
        return sum(size for request, size in relay.requests if file.path.name in request)

    query = f"select sum(start_ns) from _spans where start_ns < {count}"
    assert 0 < fetched(query) < file.size_bytes / 20
    assert fetched(query) == 0


def test_the_server_answers_from_it_and_its_sql_reads_nothing_else(bucket):
    recorder = Recorder()
    fill(bucket, recorder)
    [file] = DeltaStore(bucket.store).files(RowKind.ROLLUPS)
    other = BucketPath("traces", f"{bucket.store.key}-other")
    Bucket(other).write(
        "x.parquet", Bucket(BucketPath("traces")).read(file.partition("traces/")[2])
    )
    server = Server(bucket)

    def executions():
        return Scrape(server.get("/metrics").text).one("node_duration_seconds_count")

    assert executions() is None
    bucket.send(recorder.batch(event("range", "a", 9)))
    wait_until(lambda: executions() == 1)
    assert server.sql("select total_time_ns as ns from node_stats").json() == [{"ns": 21}]
    assert server.get("/api/services").json()["data"] == ["trainer"]
    for path in [other / "x.parquet", f"{bucket.store}/../{other.name}/x.parquet"]:
        assert bucket.stored(f"select count(*) from '{other}/x.parquet'") == [(1,)]
        assert "only the store" in server.sql(f"from '{path}'").text
    assert s3.SECRET not in server.stop()


def test_the_server_says_503_in_an_outage_and_keeps_its_counters(relay, bucket):
    fill(bucket)
    server = Server(bucket)
    relay.status_for = lambda request, status: 503 if "spans" in request else status
    failed = server.sql("select max(name) from spans")
    assert (failed.status, "answered 503" in failed.text) == (503, True)

    def scrape(failing="nothing"):
        relay.status_for = lambda request, status: 503 if failing in request else status
        found = Scrape(server.get("/metrics").text)
        return found.one("store_readable"), found.one("node_duration_seconds_count")

    scrape()
    bucket.send(Recorder().batch(event("range", "a", 9)))
    wait_until(lambda: scrape() == (1, 1))
    assert scrape(failing="_delta_log") == (0, None)
    assert scrape() == (1, 1)
    server.stop()


def test_a_local_query_does_not_ask_the_bucket_that_the_spool_filled(relay, bucket):
    fill(bucket)
    DeltaStore.open_or_create(bucket.folder / "local")
    relay.requests.clear()
    bucket.cli("sql", "from spans", GPUTRAIL_STORE=str(bucket.folder / "local"))
    assert relay.requests == []
