"""What a process reports of its own stalls, and what others report of one that is stopped."""

import json
import signal
import sys
import textwrap
import time

import pytest

from gputrail.pipeline.spool.files import Spool
from tests.support.workspace import wait_until

# A busy machine can add stalls of its own, so each test looks at the step that it holds up.
QUICK = {"GPUTRAIL_STALL_SECONDS": "0.5"}
STEPS = """
import threading
gputrail.start()
def train(first, last):
    for step in range(first, last + 1):
        gputrail.step(step)
train(1, 5)
"""


def start(workspace, source, **variables):
    script = workspace.script(STEPS + textwrap.dedent(source))
    return workspace.start([sys.executable, script], **QUICK | variables)


def reports(workspace, state="stalled"):
    rows = workspace.sql("select attributes, start_ns, last_ns from _stalls order by last_ns")
    found = [json.loads(text) | {"start_ns": start, "last_ns": last} for text, start, last in rows]
    return [report for report in found if report["state"] == state]


def report_where(workspace, condition, state="stalled"):
    return wait_until(lambda: next(filter(condition, reports(workspace, state)), None))


def stepping(report):
    (thread,) = (thread for thread in report["threads"] if thread["is_stepping"])
    return thread


def is_in(function):
    return lambda report: function in stepping(report)["functions"]


def tell(job):
    print(file=job.stdin, flush=True)


def test_a_stall_has_each_threads_stack_and_closes_when_steps_resume(workspace):
    job = start(
        workspace,
        """
        def load(): time.sleep(1000)
        def save(): input()
        threading.Thread(target=load, daemon=True).start()
        with gputrail.range("checkpoint"): save()
        train(6, 6)
        input()
        """,
    )
    report = report_where(workspace, lambda r: is_in("save")(r) and not r["is_progressing"])
    assert (report["step"], report["phase"]) == (5, "checkpoint")
    assert [thread["functions"][-1] for thread in report["threads"]] == ["save", "load"]
    assert stepping(report)["thread_id"] == job.pid
    assert not any(thread["holds_gil"] for thread in report["threads"])
    assert "groups" not in report
    tell(job)
    report_where(workspace, lambda r: r["start_ns"] == report["start_ns"], "resumed")
    workspace.cli("verify")


def test_a_held_gil_is_reported_with_its_holder_and_the_report_outlives_a_kill(workspace):
    job = start(
        workspace,
        """
        import ctypes
        def hold(): ctypes.PyDLL(None).sleep(1000)
        threading.Thread(target=hold).start()
        time.sleep(1000)
        """,
    )
    wait_until(lambda: any(b'"hold"' in batch.read_bytes() for batch in workspace.batches()))
    job.kill()
    job.wait()
    threads = reports(workspace)[-1]["threads"]
    assert [thread["functions"][-1] for thread in threads if thread["holds_gil"]] == ["hold"]
    assert not list(workspace.spool.glob("*/watched"))


def test_other_work_is_progress_and_garbage_collection_is_not(workspace):
    job = start(
        workspace,
        """
        import gc, select
        def evaluate():
            while not select.select([0], [], [], 0.01)[0]:
                with gputrail.range("batch"): pass
        def spin():
            while True: gc.collect()
        evaluate()
        spin()
        """,
        GPUTRAIL_DISABLE="",
    )
    report_where(workspace, lambda r: is_in("evaluate")(r) and r["is_progressing"])
    tell(job)
    report_where(workspace, lambda r: is_in("spin")(r) and not r["is_progressing"])


def test_a_compile_is_the_phase_while_it_lasts(workspace):
    source = "exec(compile('time.sleep(1000)', '/x/torch/_dynamo/convert_frame.py', 'exec'))"
    start(workspace, source)
    report_where(workspace, lambda report: report["phase"] == "compile")


def test_a_report_of_many_deep_threads_fits_a_message(workspace):
    start(
        workspace,
        """
        def deep(depth): return deep(depth - 1) if depth else time.sleep(1000)
        for _ in range(300): threading.Thread(target=deep, args=[100]).start()
        train(6, 6)
        deep(3)
        """,
    )
    report = report_where(workspace, is_in("deep"))
    assert 1 < len(report["threads"]) < 300
    assert workspace.sql("from losses") == []


def test_steps_that_native_code_begins_are_watched(workspace):
    start(
        workspace,
        """
        import ctypes
        from gputrail.schemas.native import PREFIX
        ctypes.CDLL(f"{PREFIX}/lib/libgputrail.so").gputrail_step()
        time.sleep(1000)
        """,
    )
    assert stepping(report_where(workspace, lambda report: report["step"] == 6))


def test_a_serving_engine_stalls_only_inside_a_batch(workspace):
    start(
        workspace,
        """
        from gputrail.producers.frameworks import engine_steps
        def idle(): time.sleep(2)
        def run_batch(): time.sleep(1000)
        engine_steps._last_step = 5
        gputrail._native.note_engine_step()
        idle()
        with engine_steps._begin_step({}): run_batch()
        """,
    )
    report_where(workspace, is_in("run_batch"))
    assert not any(map(is_in("idle"), reports(workspace)))


def test_a_lone_process_in_its_first_step_stalls_only_inside_a_phase(workspace):
    script = workspace.script(
        """
        gputrail.start()
        gputrail.step()
        def prepare(): time.sleep(2)
        def load(): time.sleep(1000)
        prepare()
        with gputrail.range("data"): load()
        """
    )
    workspace.start([sys.executable, script], GPUTRAIL_STALL_SECONDS="0.25")
    assert report_where(workspace, is_in("load"))["usual_step_ns"] is None
    assert not any(map(is_in("prepare"), reports(workspace)))


_STUCK_DUMP = """
#include <string>
#include <unistd.h>
namespace c10d { std::string dump_nccl_trace_json(bool, bool) { for (;;) pause(); } }
"""


def test_a_dump_that_never_returns_holds_up_no_report_fork_or_exit(workspace):
    library = workspace.folder / "libtorch_cuda.so"
    compiler = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    workspace.run(compiler, stdin=_STUCK_DUMP.encode())
    job = start(
        workspace,
        f"""
        import ctypes
        ctypes.CDLL("{library}")
        gputrail._native.set_process_groups([("0", "default_pg", [0, 1], "cuda:nccl")])
        def wait(): input()
        wait()
        if os.fork() == 0:
            gputrail._native.set_process_groups([])
            sys.exit()
        assert os.wait()[1] == 0
        sys.exit(7)
        """,
    )
    report = report_where(workspace, is_in("wait"))
    assert (report["groups"][0]["ranks"], report["collectives"]) == ([0, 1], None)
    assert "flight_recorder" in workspace.one("select sources from processes")
    tell(job)
    assert job.wait() == 7


@pytest.mark.parametrize(
    ("variables", "reason"),
    [({"GPUTRAIL_DISABLE": "stalls"}, "--disable"), ({"GPUTRAIL_STALL_SECONDS": "0"}, "is 0")],
)
def test_it_can_be_turned_off(workspace, variables, reason):
    assert start(workspace, "time.sleep(1.5)", **variables).wait() == 0
    assert reports(workspace) == []
    assert reason in workspace.one("select sources_off->>'stalls' from processes")


def test_a_stopped_process_is_reported_once_from_outside_and_says_when_it_goes_on(workspace):
    source = "gputrail.start(rank=3)\nwhile True: gputrail.step(); time.sleep(0.01)"
    job = start(workspace, source, GPUTRAIL_STALL_SECONDS="2")
    wait_until(lambda: any(b"rank" in f.read_bytes() for f in workspace.spool.glob("*/watched")))
    job.send_signal(signal.SIGSTOP)
    stopped_ns = time.time_ns()
    report = report_where(workspace, bool, "stopped")
    assert report["stopped_by"] == "signal"
    assert Spool(workspace.spool).note_of_last_stall()
    assert workspace.sql("select rank from _stalls where last_ns > ?", stopped_ns) == [(3,)]

    job.send_signal(signal.SIGCONT)
    report_where(workspace, lambda r: r["start_ns"] == report["start_ns"], "resumed")
    assert len(reports(workspace, "stopped")) == 1
    assert [r for r in reports(workspace) if r["last_ns"] > stopped_ns] == []
    assert workspace.sql("select rank, ended from processes") == [(3, None)]
    workspace.cli("verify")
