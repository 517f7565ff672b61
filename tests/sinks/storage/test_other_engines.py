"""What the Delta log tells other engines, and real Spark on the store."""

import json

import pytest

from gputrail.sinks.storage.delta_log import commit_name
from tests.pipeline.maintenance.history import History
from tests.support.fleet import Recorder
from tests.support.manual import examples
from tests.support.spark_env import run_spark


@pytest.fixture
def history(workspace, monkeypatch):
    return History(workspace, monkeypatch)


def changes_since(history, version):
    """The `dataChange` of each file that was added or removed."""
    history.store.refresh()
    return {
        action["dataChange"]
        for later in range(version + 1, history.store.version + 1)
        for line in (history.folder / commit_name(later)).read_text().splitlines()
        for kind, action in json.loads(line).items()
        if kind in ("add", "remove")
    }


def test_only_new_and_expired_rows_are_a_change_of_data(history):
    history.run(Recorder(), commits=3)
    assert changes_since(history, 0) == {True}
    version = history.store.version
    assert history.maintain().merged
    assert changes_since(history, version) == {False}
    version = history.store.version
    history.keep(keep_spans="1h")
    history.wait(days=1)
    assert history.maintain().expired
    assert True in changes_since(history, version)


def test_the_log_has_each_files_least_and_greatest_values(history):
    history.run(Recorder(rank=3), Recorder(rank=5), Recorder())
    history.store.refresh()
    actions = map(json.loads, (history.folder / commit_name(1)).read_text().splitlines())
    added = {a["add"]["partitionValues"]["row_kind"]: a["add"] for a in actions if "add" in a}
    for kind, column in [("spans", "start_ns"), ("spans", "rank"), ("rollups", "window_ns")]:
        logged = json.loads(added[kind]["stats"])
        found = tuple(logged[part][column] for part in ("minValues", "maxValues", "nullCount"))
        exact = f"select min({column}), max({column}), count(*) - count({column}) from _{kind}"
        assert [found] == history.sql(exact)


CHECKS = """
import json
from pyspark.sql import functions as F

rollups = rows.where("row_kind = 'rollups'")
[(last_ns,)] = rollups.agg(F.max("window_ns")).collect()
stream = spark.readStream.format("delta").option("startingVersion", 1).load(store)
sink = stream.where("row_kind = 'spans'").select("name").writeStream.format("memory")
sink.queryName("seen").trigger(availableNow=True).start().awaitTermination()
print(json.dumps([
    sorted(map(list, totals.collect())),
    [len(each.inputFiles()) for each in (rollups, rollups.where(f"window_ns = {last_ns}"))],
    spark.table("seen").count(),
]))
"""


@pytest.mark.heavy
@examples("deployment.md", program="SparkSession")
def test_spark_gets_our_totals_skips_files_and_streams_past_a_merge(history, program, tmp_path):
    recorders = Recorder(rank=0), Recorder(rank=1)
    history.run(*recorders, commits=4)
    assert history.maintain().merged
    history.run(*recorders, commits=2, every_seconds=60)
    printed = run_spark(program.text + CHECKS, tmp_path, GPUTRAIL_STORE=str(history.folder))
    totals, files, streamed = json.loads(printed.splitlines()[-1])
    ours = history.sql(
        """select service, version, kind, name, execution_count, total_time_ns, min_time_ns,
                  max_time_ns, self_time_ns from node_stats order by all"""
    )
    assert len(ours) == 3
    assert totals == [list(row) for row in ours]
    assert files == [3, 1]
    assert [(streamed,)] == history.sql("select count(*) from spans")
