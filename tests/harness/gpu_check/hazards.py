"""What real jobs do that a stand-in cannot show: other runtimes, threads, forks and rough ends."""

import shutil
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

from tests.harness.gpu_check.checks import within

PROGRAMS = [sys.executable, "-m", "tests.harness.gpu_check.programs"]
LAUNCHES = 50
CLOCK_TOLERANCE_NS = 100_000


def _counted(run):
    kernels = within(run, "measured")
    yield len(kernels) == LAUNCHES, f"{len(kernels)} kernels in the range, of {LAUNCHES}"
    yield not run.lost, f"lost: {run.lost or 'nothing'}; off: {run.sources_off}"


def cuda_program(runner):
    """With the runtime linked in, as nvcc has it, and nothing of gputrail's."""
    if not shutil.which("nvcc"):
        yield False, "there is no nvcc to build it with"
        return
    program, source = runner.spool.with_name("program"), Path(__file__).with_name("program.cu")
    subprocess.run(["nvcc", "-arch=native", source, "-o", program], check=True)
    run = runner.run("cuda_program", "recorded", command=[program])
    yield from _counted(run)
    moved = {span["name"]: span["bytes"] for span in run.spans if span["kind"] == "memcpy"}
    yield moved == {"Memcpy DtoH (Device -> Pageable)": 4096}, f"copies: {moved}"

    launches = {s["correlation_id"]: s for s in within(run, "measured", "runtime")}
    kernels = within(run, "measured")
    early = max(launches[k["correlation_id"]]["start_ns"] - k["start_ns"] for k in kernels)
    [awaited] = (span for span in run.spans if span["name"] == "measured")
    ends = [span["start_ns"] + span["duration_ns"] for span in (awaited, *kernels)]
    late = max(ends[1:]) - ends[0]
    yield (
        max(early, late) < CLOCK_TOLERANCE_NS,
        f"kernels begin at least {-early / 1000:.1f} us after their launch, and end "
        f"{-late / 1000:.1f} us before the wait for them does",
    )


def alone(library, runner):
    yield from _counted(runner.run(library, "recorded", command=[*PROGRAMS, library]))


def jax_alone(runner):
    """It may launch from a pool, outside our range."""
    run = runner.run("jax_alone", "recorded", command=[*PROGRAMS, "jax_alone"])
    [measured] = (span for span in run.spans if span["name"] == "measured")
    paths = Counter(
        span["path"]
        for span in run.spans
        if span["kind"] == "kernel" and span["start_ns"] > measured["start_ns"]
    )
    yield paths.total() == LAUNCHES, f"kernels by path: {dict(paths)}"
    yield not run.lost, f"lost: {run.lost or 'nothing'}; off: {run.sources_off}"


def started_late(runner):
    yield from _counted(runner.run("started_late", "plain", command=[*PROGRAMS, "started_late"]))


def threads_and_forks(runner):
    run = runner.run("threads_and_forks", "recorded", command=[*PROGRAMS, "threads_and_forks"])
    paths = Counter(span["path"] for span in run.spans if span["kind"] == "kernel")
    own = [paths[f"thread {number}"] for number in range(8)]
    yield own == [100 * LAUNCHES] * 8, f"kernels in the ranges of eight threads: {own}"
    yield from _counted(run)


def rough_ends(runner):
    for end, code, loss in [("busy_at_exit", 0, None), ("killed", -9, "gpu_undelivered")]:
        run = runner.run(end, "recorded", command=[*PROGRAMS, end], ends_with=code)
        kernels, lost = len(within(run, "measured")), run.lost
        accounted = loss in lost if loss else set(lost) <= {"gpu_invalid"}
        yield kernels == LAUNCHES and accounted, f"{end}: {kernels} kernels; lost: {lost}"


CHECKS = {name: partial(alone, name) for name in ("cupy_alone", "numba_alone")} | {
    check.__name__: check
    for check in (cuda_program, jax_alone, started_late, threads_and_forks, rough_ends)
}
