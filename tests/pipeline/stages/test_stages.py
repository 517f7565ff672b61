import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import gputrail
from gputrail.pipeline.source import Message
from gputrail.pipeline.spool.files import Spool
from gputrail.pipeline.spool.source import SpoolSource
from gputrail.pipeline.stages.ledger import Intervals
from gputrail.pipeline.worker import Worker
from gputrail.schemas.store.rows import BUCKETS_PER_DOUBLING, WINDOW_NS
from gputrail.sinks.storage.delta import DeltaStore
from tests.pipeline.stages.test_merging import rolled_up
from tests.support import otlp


@given(st.lists(st.tuples(st.integers(0, 25), st.integers(1, 5))))
def test_intervals_behave_as_a_set_and_keep_only_its_runs(runs):
    intervals, numbers = Intervals(), set()
    for start, length in runs:
        intervals.add(start, start + length)
        numbers.update(range(start, start + length))
    assert {number for number in range(-1, 32) if number in intervals} == set(numbers)
    assert len(intervals._edges) == 2 * len({n for n in numbers if n - 1 not in numbers})


def test_a_buckets_middle_is_within_two_percent_of_every_duration_in_it():
    durations = np.concatenate(
        [np.arange(10_000), np.geomspace(1e4, 1e18, 30_000).astype(np.int64)]
    )
    message = otlp.message([otlp.span("n", ns) for ns in durations.tolist()])
    [histogram] = rolled_up([Message("", message)])["histogram"].to_pylist()
    buckets = np.repeat(*zip(*(cell.values() for cell in histogram), strict=True))
    middles = np.round(2 ** ((buckets - 0.5) / BUCKETS_PER_DOUBLING))
    assert (np.abs(middles - durations) <= 0.02 * durations).all()


def test_rollups_split_by_window_and_device_and_skip_what_is_not_an_execution(workspace):
    edge = otlp.EPOCH_NS + WINDOW_NS
    workspace.send(
        otlp.message(
            [
                otlp.span("k", 5, edge - 1, kind="kernel", device=0),
                otlp.span("k", 0, edge, kind="kernel", device=0),
                otlp.span("k", 9, edge, kind="kernel", device=1, flops=2.0),
                otlp.span("copy", 3, kind="memcpy", bytes=4096),
                otlp.span("foreign", 7),
                otlp.span("no start", otlp.EPOCH_NS, 0),
                otlp.span("backwards", -7),
                otlp.span("open", kind="range", unfinished=True),
            ]
        )
    )
    assert workspace.sql(
        f"select name, device, window_ns - {edge}, total_time_ns, p99_ns, self_time_ns,"
        " memory_allocated, flops from node_windows order by all"
    ) == [
        ("copy", None, -WINDOW_NS, 3, 3, 3, 0, None),
        ("foreign", None, -WINDOW_NS, 7, 7, None, 0, None),
        ("k", 0, -WINDOW_NS, 5, 5, 5, 0, None),
        ("k", 0, 0, 0, 0, 0, 0, None),
        ("k", 1, 0, 9, 9, 9, 0, 2),
    ]


def test_two_workers_with_the_same_batch_store_it_once(workspace):
    """The ledger is checked again at the commit: here no source position could tell."""
    payload = otlp.message([otlp.span("shared")])
    other_spool = workspace.folder / "other" / ("0" * 32)
    other_spool.mkdir(parents=True)
    (other_spool / "0.otlp").write_bytes(payload)
    (other_spool / "1.otlp").write_bytes(otlp.message([otlp.span("own")]))

    class Overtaken(SpoolSource):
        def advances(self):
            workspace.send(payload), workspace.deliver()
            return {}

    worker = Worker(
        DeltaStore.open_or_create(workspace.store), Overtaken(Spool(other_spool.parent)), 5
    )
    worker.run_round()
    assert worker.ingested.events == 0
    worker.run_round()
    assert (worker.ingested.events, worker.ingested.duplicates) == (1, 1)
    assert workspace.stored("select name from spans order by 1") == [("own",), ("shared",)]


def test_absurd_figures_are_unknown_rather_than_wrapped_and_spoil_no_other(workspace):
    in_seconds = otlp.span("start in seconds", otlp.EPOCH_NS, 1_800_000_000)
    odd = otlp.span("odd", 5, cache_misses=-1, flops=1e308)
    workspace.send(otlp.message([in_seconds] * 6 + [odd] * 2))
    assert workspace.sql(
        "select name, total_time_ns, avg_time_ns, flops from node_stats order by 1"
    ) == [
        ("odd", 10, 5, None),
        ("start in seconds", None, None, None),
    ]
    assert list(gputrail.open_store().node_stats()) == [("span", "odd")]


def test_other_senders_processes_are_told_apart_and_empty_resources_leave_no_row(workspace):
    labels = [{"service.name": name, "service.instance.id": "0"} for name in "ab"]
    workspace.send(*(otlp.message([otlp.span("s")], each) for each in labels), b"\n\0" * 1000)
    assert workspace.sql("select service, events_stored from processes order by 1") == [
        ("a", 1),
        ("b", 1),
    ]
    assert workspace.stored("from losses") == []


def test_an_entry_that_cannot_be_read_does_not_block_the_spool(workspace, caplog):
    workspace.send(otlp.message([otlp.span("read")]))
    workspace.batches()[0].with_name("0.otlp").mkdir()
    assert workspace.sql("select name from spans") == [("read",)]
    assert "0.otlp" in caplog.text
