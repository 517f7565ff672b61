"""Two ways for a program that a test starts to be captured. They need none of the dependencies."""

import _thread
import contextlib
import json
import os
import struct
import threading
import time
from pathlib import Path

from gputrail.producers.captures.agent import runner
from gputrail.schemas import native

ID = "00000000000000c1"


@contextlib.contextmanager
def capture(*profilers, capture_id=ID):
    """Runs the agent for just the block, and gives its reports, which are complete after that."""
    started, over, done, reports = threading.Event(), threading.Event(), threading.Event(), {}

    def is_over(timeout_s):
        if timeout_s:
            started.set()
        return over.wait(timeout_s)

    def run():
        try:
            runner.run(capture_id, profilers, is_over, reports.__setitem__)
        finally:
            started.set(), done.set()

    native.recorder.set_capture(int(capture_id, 16))
    _thread.start_new_thread(run, ())
    started.wait()
    try:
        yield reports
    finally:
        over.set(), done.wait()
        native.recorder.set_capture(0)


def requested(seconds, *profilers, meanwhile=lambda: time.sleep(0.01)):
    """Sends a real request, repeats `meanwhile` until the capture is over, and gives the answer."""
    fields = {"step": 2, "kernel": 3, "extended": 4, "gpu": 5, "sample": 6}
    options = struct.pack("<Bd", 9, seconds) + b"".join(
        bytes([fields[p] << 3, 1]) for p in profilers
    )
    head = struct.pack("<BBBQBB", 8, 1, 17, int(ID, 16), 26, len(options))
    spool = Path(os.environ["GPUTRAIL_SPOOL"])
    (spool / "requests").mkdir(exist_ok=True)
    draft = spool / "requests" / "draft"
    draft.write_bytes(head + options + struct.pack("<BQ", 49, time.time_ns() + 60 * 10**9))
    request = draft.rename(draft.with_name(f"{ID}.request"))
    answer = spool / "answers" / f"{ID}.{native.current_process()}.json"
    while not answer.exists() or (said := json.loads(answer.read_text()))["status"] == "running":
        meanwhile()
    request.unlink()
    return said
