"""What `gputrail run` says while its job hangs."""

import os
import signal
import subprocess
import sys
import time

from tests.support.workspace import GPUTRAIL, wait_until

JOB = """
def deadlock(): input()
for _ in range(5): gputrail.step()
deadlock()
while True: gputrail.step(); time.sleep(0.01)
"""


def start(workspace, *flags):
    command = [sys.executable, workspace.script(JOB)]
    return workspace.start_cli(
        "run", "--stall-seconds", "0.5", *flags, "--", *command, GPUTRAIL_QUIET="0"
    )


def wait_for_stored_reports(workspace, count):
    """A query would ingest, and here only `run` may."""
    wait_until(lambda: len(list(workspace.store.glob("row_kind=stalls/*/*.parquet"))) >= count)


def test_a_hang_is_printed_once_while_it_lasts(workspace):
    job = start(workspace)
    lines = [job.stderr.readline() for _ in range(3)]
    assert lines[0].startswith("gputrail: The process ")
    assert "at deadlock (" in lines[1]
    assert "gputrail hangs --run " in lines[2]
    wait_for_stored_reports(workspace, 3)  # so that a later round has also given its answer
    print(file=job.stdin, flush=True)
    assert job.stderr.readline() == "gputrail: The job no longer hangs.\n"


def test_quiet_prints_nothing_and_still_stores_the_stall(workspace):
    job = start(workspace, "--quiet")
    wait_for_stored_reports(workspace, 2)
    job.terminate()
    assert job.stderr.read() == ""


def test_a_job_that_is_suspended_with_run_goes_on_and_reports_no_stall(workspace):
    script = workspace.script(
        """
        import select
        while not select.select([0], [], [], 0.01)[0]:
            if gputrail.step() == 10: print(flush=True)
        """
    )
    command = [*GPUTRAIL, "run", "--stall-seconds", "2", "--", sys.executable, script]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, process_group=0, **pipes) as job:
        job.stdout.readline()
        wait_until(lambda: list(workspace.spool.glob("*/watched")))
        os.killpg(job.pid, signal.SIGSTOP)
        time.sleep(3)
        os.killpg(job.pid, signal.SIGCONT)
        time.sleep(1)
        assert job.communicate(b"\n") == (b"", b"")
    assert job.returncode == 0
    assert workspace.sql("from _stalls") == []
