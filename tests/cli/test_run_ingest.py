"""Without Kafka, `gputrail run` stores its job's events as it goes."""

import os
import sys
from pathlib import Path

import pytest

import gputrail
from tests.support.workspace import GPUTRAIL, wait_until

WAITS = """
    for _ in range(20_000):
        with gputrail.range("work"): pass
    gputrail.flush()
    print(flush=True), input()
    with gputrail.range("last"): pass
"""
COUNTS = "select name, sum(execution_count) from node_stats group by 1 order by 1"


def stored_counts(workspace):
    try:
        return workspace.stored(COUNTS)
    except gputrail.GputrailError:  # not made yet
        return []


@pytest.mark.heavy
def test_several_runs_store_each_event_once_while_their_jobs_go_on(workspace):
    command = [*GPUTRAIL, "run", "--", sys.executable, workspace.script(WAITS)]
    runs = [workspace.start(command) for _ in range(3)]
    wait_until(lambda: stored_counts(workspace) == [("work", 60_000)], 120)
    for run in runs:
        print(file=run.stdin, flush=True)
    assert [(run.wait(120), run.stderr.read()) for run in runs] == [(0, "")] * 3
    assert (workspace.stored(COUNTS), workspace.batches()) == ([("last", 3), ("work", 60_000)], [])


def test_a_round_has_a_lower_priority_and_takes_none_of_the_jobs_signals(workspace):
    script = workspace.script("gputrail.mark('m'); sys.exit(7)")
    run = workspace.start([*GPUTRAIL, "run", "--", sys.executable, script])

    def round_of_lower_priority():
        for children in Path(f"/proc/{run.pid}/task").glob("*/children"):
            for pid in map(int, children.read_text().split()):
                if os.getpriority(os.PRIO_PROCESS, pid) > os.getpriority(os.PRIO_PROCESS, 0):
                    return pid
        return None

    pid = wait_until(lambda: _unless_ended(round_of_lower_priority))
    os.kill(pid, 10)
    assert run.wait(60) == 7
    assert workspace.stored("select name from spans") == [("m",)]


def _unless_ended(look):
    try:
        return look()
    except OSError:
        return None


def test_a_store_that_cannot_be_written_costs_one_warning_and_no_event(workspace):
    script = workspace.script("gputrail.mark('m'); sys.exit(7)")
    done = workspace.cli("run", "--store", "/proc/store", "--", sys.executable, script, expect=7)
    (warning,) = done.stderr.splitlines()
    assert ("/proc/store" in warning, "wait in the spool" in warning) == (True, True)
    assert workspace.sql("select name from spans") == [("m",)]


@pytest.mark.parametrize("way", ["flag", "variable"])
def test_run_saves_the_retention_that_it_is_given(workspace, way):
    script = workspace.script("gputrail.mark('m')")
    flag = ["--keep-spans", "90d"] if way == "flag" else []
    variables = {} if flag else {"GPUTRAIL_KEEP_SPANS": "90d"}
    workspace.cli("run", *flag, "--", sys.executable, script, **variables)
    done = workspace.cli("maintain")
    assert "raw spans for 90d" in done.stdout + done.stderr
