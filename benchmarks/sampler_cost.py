"""How much a capture's sampler slows a CPU-bound program.

A shared machine's speed drifts by more than is being measured. So one process is captured again and
again, each capture is compared with the pauses on both sides of it, and the result is the median
of those ratios, with its confidence interval.
"""

import bisect
import multiprocessing
import os
import statistics
import threading
import time
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path

import gputrail
from benchmarks.harness import Row, median_and_interval
from gputrail.app.capture import make_request
from gputrail.pipeline.captures.mailbox import Mailbox
from gputrail.pipeline.spool.files import Spool
from gputrail.schemas.config.settings import load_settings

CAPTURES, CAPTURE_SECONDS, PAUSE_SECONDS = 150, 0.6, 0.5
DEPTH, IDLE_THREADS = 50, 30
SERVICE = "sampled"

# Each has a name of its own, as a framework's layers do.
_LAYERS = "\n".join(
    [f"def layer_{n}(call): return layer_{n + 1}(call)" for n in range(DEPTH)]
    + [f"def layer_{DEPTH}(call): return call()"]
)


def _tokenise(text: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    for word in text.split():
        counts[word] = counts.get(word, 0) + len(word)
    return counts


def _program(spool: Path, on_one_core: bool, pipe: Connection) -> None:
    """Sends the times at which its equal pieces of work ended, and its other threads' CPU time."""
    if on_one_core:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    assert gputrail.start(service=SERVICE, spool=spool)
    layers: dict[str, object] = {}
    exec(_LAYERS, layers)
    outermost = layers["layer_0"]
    assert callable(outermost)
    for _ in range(IDLE_THREADS):
        threading.Thread(target=outermost, args=[threading.Event().wait], daemon=True).start()
    text = " ".join(f"word{n % 97}" for n in range(200))
    ends: list[tuple[int, int]] = []

    def work() -> None:
        pipe.send("ready")
        while not pipe.poll():
            for _ in range(300):
                _tokenise(text)
            ends.append((time.time_ns(), time.process_time_ns() - time.thread_time_ns()))

    outermost(work)
    pipe.send(ends)


def _capture_repeatedly(folder: Path) -> None:
    settings = load_settings(spool=folder / "spool", store=folder / "store")
    mailbox = Mailbox(Spool(settings.spool))
    options = gputrail.TraceOpts(duration=CAPTURE_SECONDS, use_sample_profiler=True)
    for _ in range(CAPTURES + 1):  # the first also imports the agent
        request = make_request(settings, options, SERVICE, None, None, (), None)
        mailbox.post(request, 5)
        time.sleep(CAPTURE_SECONDS + PAUSE_SECONDS)
        mailbox.withdraw(request.capture)
    time.sleep(PAUSE_SECONDS)


def _measure(folder: Path, on_one_core: bool) -> list[Row]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    program = context.Process(target=_program, args=(folder / "spool", on_one_core, theirs))
    program.start()
    try:
        ours.recv()
        _capture_repeatedly(folder)
    finally:
        ours.send("stop")
    ends = ours.recv()
    program.join()

    with gputrail.open_store(folder / "store", spool=folder / "spool") as store:
        windows = store.sql(
            "SELECT start_ns, end_ns FROM captures WHERE status = 'complete' ORDER BY 1"
        ).fetchall()
        [(samples, depth, threads)] = store.sql(
            "SELECT sum(samples) FILTER (thread_id = pid), median(depth), count(DISTINCT thread_id)"
            " FROM stack_samples"
        ).fetchall()
    rate = samples / sum(end - start for start, end in windows) * 1e9

    def per_piece(start_ns: int, end_ns: int) -> tuple[float, float]:
        """The time of a piece of work, and the share of a core that the other threads used."""
        first, last = (bisect.bisect(ends, (time_ns,)) for time_ns in (start_ns, end_ns))
        wall_ns, others_ns = (b - a for a, b in zip(ends[first], ends[last], strict=True))
        return wall_ns / (last - first), others_ns / wall_ns

    # A capture counts from a little before its start until what it wrote has been drained.
    margin_ns = 30_000_000
    windows = [(start - margin_ns // 3, end + margin_ns) for start, end in windows]
    pauses = [per_piece(before[1], after[0]) for before, after in pairwise(windows)]
    ratios, shares = [], []
    for (start, end), (before, after) in zip(windows[1:-1], pairwise(pauses), strict=True):
        piece_ns, others = per_piece(start, end)
        diluted = (end - start) / (end - start - margin_ns * 4 / 3)
        ratios.append((2 * piece_ns / (before[0] + after[0]) - 1) * diluted)
        shares.append((others - (before[1] + after[1]) / 2) * diluted)
    slower, low, high = median_and_interval(ratios)

    # A sampler that did less than it claims would be cheap for a bad reason.
    whole = rate > 95 and depth > DEPTH and threads == IDLE_THREADS + 1
    return [
        Row(
            f"sampler at {rate:.0f} Hz, " + ("sharing one core" if on_one_core else "a spare core"),
            f"{slower:+.2%} time" + ("" if whole else " (SAMPLES MISSING)"),
            "the same process between captures",
            f"95% between {low:+.2%} and {high:+.2%}",
            "" if on_one_core else "under 2%",
            on_one_core or (whole and high < 0.02),
        ),
        Row("  its threads' CPU time", f"{statistics.median(shares):.2%} of a core", "", ""),
    ]


def run(folder: Path) -> list[Row]:
    return _measure(folder / "spare", False) + _measure(folder / "shared", True)
