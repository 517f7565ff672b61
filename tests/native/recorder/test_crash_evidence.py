"""However a process ends, all that it recorded is stored. While it hangs, a view says where."""

import itertools
import signal
import sys
import time

import pytest

from tests.support.workspace import wait_until

DEATHS = {
    "sigkill": ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
    "segfault": ("ctypes.string_at(0)", -signal.SIGSEGV),
    "sigterm": ("os.kill(os.getpid(), signal.SIGTERM), time.sleep(60)", -signal.SIGTERM),
    "os._exit": ("os._exit(3)", 3),
}

# The rings hold all of it, however late the drain thread is, so nothing may be lost.
JOB = """
    import ctypes, resource, threading
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gputrail.start()
    def work():
        for _ in range(5000):
            with gputrail.range("work", flops=2): pass
    def load():
        with gputrail.range("load"): work(), loaded.set(), threading.Event().wait()
    loaded = threading.Event()
    threading.Thread(target=load, name="loader").start(), loaded.wait()
    with gputrail.range("epoch"):
        gputrail.register_allocation(1, 64, "weights"), work(), gputrail.flush()
        with gputrail.range("step"):
            work(), time.sleep(0.05), work(), gputrail.mark("last words")
            {death}
"""
QUICK = [("segfault", 0), ("sigterm", 10)]
CASES = [
    pytest.param(*case, marks=[] if case in QUICK else pytest.mark.heavy)
    for case in itertools.product(DEATHS, [0, 10])
]


@pytest.mark.parametrize(("death", "budget"), CASES)
def test_a_sudden_end_loses_nothing_and_leaves_open_ranges_unfinished(workspace, death, budget):
    statement, status = DEATHS[death]
    workspace.python(JOB.format(death=statement), status, GPUTRAIL_EVENT_BUDGET=str(budget))
    ended, stored, folded = workspace.one(
        "select ended, events_stored, events_folded from processes"
    )
    assert (ended, stored, folded > 0) == ("recovered", 20_005, budget > 0)
    assert workspace.stored("from losses") == []
    assert workspace.stored(
        "select name, execution_count, flops from node_stats where execution_count > 0"
    ) == [("work", 20_000, 40_000)]
    assert workspace.stored(
        "select thread_name, kind, path, unfinished from spans where name != 'work' order by all"
    ) == [
        ("MainThread", "alloc", "epoch", False),
        ("MainThread", "marker", "epoch/step", False),
        ("MainThread", "range", "epoch", True),
        ("MainThread", "range", "epoch/step", True),
        ("loader", "range", "load", True),
    ]


def test_a_damaged_record_costs_only_itself_and_is_reported(workspace):
    job = """
        import glob
        gputrail.start(), gputrail.flush()
        # Pipes where the next batches go hold the drain thread, so that all stays in the rings.
        (folder,) = glob.glob(os.environ["GPUTRAIL_SPOOL"] + "/*/")
        pipes = [f"{folder}/{number:012}.tmp" for number in range(1, 9)]
        for pipe in pipes: os.mkfifo(pipe)
        for name in ("before", "damaged", "after"):
            with gputrail.range(name, **{f"of_{name}": 1}): pass
        os._exit(0)
    """
    workspace.python(job, GPUTRAIL_RING_DIR="spool")
    for pipe in workspace.spool.glob("*/*.tmp"):
        pipe.unlink()
    (rings,) = workspace.spool.glob("*/rings")
    rings.write_bytes(rings.read_bytes().replace(b"\x0aof_damaged", b"\x7fof_damaged"))
    assert workspace.sql("select name from spans order by start_ns") == [("before",), ("after",)]
    assert workspace.stored("select reason, events from losses") == [("rings_lost", None)]


@pytest.mark.heavy  # it waits for two heartbeats
def test_a_hang_is_dated_from_its_start_and_ages_also_while_folding(workspace):
    hangs = """
        import ctypes, threading
        gputrail.start()
        for _ in range(5000):
            with gputrail.range("all_reduce"): pass
        before_ns = time.time_ns()
        with gputrail.range("all_reduce"):
            print(threading.get_native_id(), before_ns, time.time_ns(), flush=True)
            ctypes.PyDLL(None).sleep(600)  # with the GIL
    """
    hung = workspace.start([sys.executable, workspace.script(hangs)], GPUTRAIL_EVENT_BUDGET="10")
    thread, before_ns, after_ns = map(int, hung.stdout.readline().split())
    where = "select pid, thread_id, path, start_ns, open_ns from open_ranges where open_ns > $1"
    ((*place, start_ns, open_ns),) = wait_until(lambda: workspace.sql(where, 10**8))
    assert place == [hung.pid, thread, "all_reduce"]
    slack_ns = 2_000_000  # the wall clock's offset is followed to within a millisecond
    assert before_ns - slack_ns <= start_ns <= after_ns + slack_ns

    ((*_, same_start_ns, later_ns),) = wait_until(lambda: workspace.sql(where, open_ns))
    assert same_start_ns == start_ns
    assert start_ns + later_ns <= time.time_ns() + slack_ns
    hung.kill(), hung.wait()
    unfinished = "select start_ns, duration_ns >= $1 from spans where unfinished"
    assert workspace.sql(unfinished, later_ns) == [(start_ns, True)]
