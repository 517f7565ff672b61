"""The wait for other ranks in the step records."""

import pytest

from tests.pipeline.maintenance.history import History
from tests.support import traces
from tests.support.ranks import job, slow

WAITS = [
    *("rank_wait", "all_reduce", "grads-reduce-scatter", "AllGather_params", "MPI_Alltoallv"),
    *("barrier", "send_forward_recv_backward", "backward-send", "MPI_Sendrecv"),
]
OTHERS = [
    *(
        "small_reduce",
        "barriers",
        "send_metrics",
        "forward",
        "before_all_reduce_hook",
        "_",
        "x" * 99,
    ),
    *("nccl:all_reduce", "gloo:all_reduce", "c10d::allreduce_"),
]


@pytest.mark.parametrize("budget", ["0", "100"])
def test_a_wait_is_counted_once_in_the_phase_around_it_whether_or_not_it_was_folded(
    workspace, budget
):
    source = """
        import threading
        def wait(name="rank_wait"):
            with gputrail.range(name): pass
        gputrail.start()
        for step in range(1, 2001):
            gputrail.step(step)
            if step == 1: continue
            with gputrail.range("forward"): wait()
            with gputrail.range("backward"), gputrail.range("all_reduce"): wait()
            wait("barrier")
            if step == 9:
                thread = threading.Thread(target=wait, args=["send"])
                thread.start(), thread.join()
        gputrail.step(2001)
    """
    workspace.python(source, GPUTRAIL_EVENT_BUDGET=budget, GPUTRAIL_DISABLE="gc")
    paths = dict(workspace.sql("select path, sum(total_time_ns) from node_windows group by all"))
    waits = [paths[path] for path in ("forward/rank_wait", "backward/all_reduce", "barrier")]
    assert workspace.stored(
        """select sum(forward_wait_ns), sum(backward_wait_ns), sum(data_wait_ns), sum(rank_wait_ns),
                  sum(forward_ns), list(step) filter (rank_wait_ns is null) from steps"""
    ) == [(*waits[:2], 0, sum(waits), paths["forward"], [1])]
    assert workspace.stored("select count(*) > 0 from folded") == [(budget != "0",)]


def test_the_recorder_and_the_views_take_the_same_names_for_waits(workspace):
    workspace.python(f"""
        gputrail.start()
        for name in {WAITS + OTHERS}:
            gputrail.step()
            with gputrail.range(name): time.sleep(0.001)
        gputrail.step()
    """)
    found = workspace.sql(
        """select name, rank_wait_ns > 0, _names_a_wait(name) from spans join steps using (step)
           where kind = 'range' and name != 'gc' order by step"""
    )
    assert found == [(name, name in WAITS, name in WAITS) for name in WAITS + OTHERS]


def test_in_a_trace_another_threads_exchange_is_a_wait_only_while_nothing_else_runs(workspace):
    events = [
        traces.event("user_annotation", "ProfilerStep#1", 0, 1000),
        traces.event("user_annotation", "backward", 100, 700),
        traces.event("cpu_op", "aten::addmm", 100, 300),
        traces.event("cpu_op", "aten::copy_", 110, 10),
        traces.event("user_annotation", "gloo:all_reduce", 200, 400, tid=11),
        traces.event("user_annotation", "gloo:all_reduce", 500, 200, tid=12),
        traces.event("cpu_op", "aten::div_", 750, 10),
        traces.event("user_annotation", "nccl:all_reduce", 850, 10),
        traces.event("user_annotation", "barrier", 900, 50),
    ]
    path = traces.write(workspace.folder / "trace.json", {"traceEvents": events})
    assert traces.import_traces(path)[0] == 0
    assert workspace.stored("select backward_ns, backward_wait_ns, rank_wait_ns from steps") == [
        (700_000, 300_000, 350_000)
    ]
    assert "rank wait" in workspace.cli("steps").stdout


def test_a_wait_on_autograds_thread_is_the_callers_in_backward(workspace):
    workspace.python("""
        import threading
        def wait():
            with gputrail.range("rank_wait"): time.sleep(0.01)
        gputrail.start()
        gputrail.step()
        with gputrail.range("backward"):
            thread = threading.Thread(target=wait, name="pt_autograd_0")
            thread.start(), thread.join()
        gputrail.step()
    """)
    waited_ns = workspace.one("select duration_ns from spans where name = 'rank_wait'")
    assert workspace.stored("select backward_wait_ns, rank_wait_ns from steps") == [
        (waited_ns,) * 2
    ]


def test_waits_and_the_verdict_outlast_raw_spans_and_merging_by_the_hour(workspace, monkeypatch):
    history = History(workspace, monkeypatch)
    history.ingest(*job("job", slow(1, forward=50), ranks=2))
    waits = (
        "select rank, sum(rank_wait_ns), sum(backward_wait_ns) from steps group by all order by 1"
    )
    before = history.sql(waits)
    history.wait(days=40)
    history.maintain()
    assert history.sql("select max(step_count) > 1, (select count(*) from spans) from steps") == [
        (True, 0)
    ]
    assert history.sql(waits) == before
    late = "select rank, extra_phase from stragglers where confidence is not null"
    assert history.sql(late) == [(1, "forward")]
