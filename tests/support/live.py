"""A program that records when it is told to, and the daemons that carry its events."""

import signal
import sys

import gputrail
from tests.support.workspace import wait_until

_TAGGING = """
    gputrail.start("live")
    tags = iter(range(10**9))
    gputrail.push_range("job", tag=next(tags))
    for line in sys.stdin:
        for _ in range(int(line)):
            with gputrail.range("work", tag=next(tags)): pass
        print(gputrail.flush(60), flush=True)
    gputrail.pop_range()
"""


class Program:
    """Its ranges `work` lie in one range `job`, which ends when it does."""

    def __init__(self, workspace, **variables):
        self.process = workspace.start([sys.executable, workspace.script(_TAGGING)], **variables)
        self.recorded = 0

    def record(self, count):
        """Returns whether the spool took them."""
        print(count, file=self.process.stdin, flush=True)
        self.recorded += count
        return {"True\n": True, "False\n": False}[self.process.stdout.readline()]

    def end(self):
        self.process.stdin.close()
        assert self.process.wait(60) == 0
        self.recorded += 1


def start_daemon(workspace, command, **variables):
    return workspace.start_cli(command, **{"GPUTRAIL_COMMIT_SECONDS": "0.3"} | variables)


def terminate(daemon):
    """Returns what it said."""
    daemon.send_signal(signal.SIGTERM)
    status, said = daemon.wait(120), daemon.stderr.read()
    assert (status, "Traceback" in said) == (0, False), said
    return said


def wait_for_spans(workspace, count, *daemons):
    """Until the store has that many, and none twice."""

    def stored():
        for daemon in daemons:
            assert daemon.poll() is None, daemon.stderr.read()
        try:
            (row,) = workspace.stored("select count(*), count(distinct span_id) from spans")
        except gputrail.GputrailError:  # not made yet
            return None
        return row if row[0] >= count else None

    assert wait_until(stored, 120) == (count, count)
