"""What a range costs from C++, beside Tracy and two reads of the clock."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

from benchmarks.harness import Row, stored_and_lost
from tests.support.environments import environment
from tests.support.network import own_network
from tests.support.nvidia import WITH_GPUTRAIL, compile_program, with_library

WORK = 'GPUTRAIL_RANGE("n") in C++'


def _build(folder: Path) -> Path:
    create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"]
    tracy = environment("tracy", lambda prefix: [[*create, prefix, "tracy-profiler-client"]])
    source = Path(__file__).with_name("native_range.cpp")
    options = ["-DTRACY_ENABLE", f"-isystem{tracy / 'include/tracy'}", *WITH_GPUTRAIL]
    options += with_library(tracy / "lib", "libTracyClient.so")
    folder.mkdir()
    return compile_program(source, folder / "program", "-O2", *options)


def _rows(program: Path, folder: Path, threads: int) -> list[Row]:
    runs, recorded = [], 0
    # Tracy would sample the whole system as root, which is no part of a zone's cost.
    variables = {"GPUTRAIL_SPOOL": str(folder / "spool"), "TRACY_NO_SYS_TRACE": "1"}
    for viewer in ([], ["viewer"]):
        command = [*own_network(), program, str(threads), *viewer]  # it listens and broadcasts
        *figures, ranges = subprocess.check_output(command, env=os.environ | variables).split()
        runs.append([float(figure) for figure in figures])
        recorded += int(ranges)
    ours, tracy, reads = min(runs, key=lambda run: run[1] / run[0])  # the better for Tracy
    assert stored_and_lost(folder) == (recorded, 0)
    work = f"{WORK}, {threads} thread(s)"
    return [
        Row.within(work, ours, "a Tracy zone", tracy, 1),
        Row.within(work, ours, "two clock reads", reads, 1.4),
    ]


def run(folder: Path) -> list[Row]:
    if platform.machine() != "x86_64" or not shutil.which("micromamba"):
        return [Row(WORK, "", "", "needs x86-64 and micromamba", "measured", met=False)]
    program = _build(folder)
    return [row for threads in (1, 2) for row in _rows(program, folder / str(threads), threads)]
