"""What a range costs from C++, beside Tracy and two reads of the clock."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

from benchmarks.harness import Row, stored_and_lost
from tests.support.environments import environment
from tests.support.network import own_network
from tests.support.nvidia import WITH_GPUTRAIL, with_library

WORK = 'GPUTRAIL_RANGE("n") in C++'


def _build(folder: Path) -> Path:
    create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"]
    tracy = environment("tracy", lambda prefix: [[*create, prefix, "tracy-profiler-client"]])
    source = Path(__file__).with_name("native_range.cpp")
    options = ["-DTRACY_ENABLE", f"-isystem{tracy / 'include/tracy'}", *WITH_GPUTRAIL]
    options += with_library(tracy / "lib", "libTracyClient.so")
    folder.mkdir()
    compiler = ["c++", "-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror", "-pthread"]
    subprocess.run([*compiler, source, "-o", folder / "program", *options], check=True)
    return folder / "program"


def run(folder: Path) -> list[Row]:
    if platform.machine() != "x86_64" or not shutil.which("micromamba"):
        return [Row(WORK, "", "", "needs x86-64 and micromamba", "measured", met=False)]
    program, runs, recorded = _build(folder), [], 0
    # Tracy would sample the whole system as root, which is no part of a zone's cost.
    variables = {"GPUTRAIL_SPOOL": str(folder / "spool"), "TRACY_NO_SYS_TRACE": "1"}
    for arguments in ([], ["viewer"]):
        command = [*own_network(), program, *arguments]  # it listens and broadcasts
        *figures, ranges = subprocess.check_output(command, env=os.environ | variables).split()
        runs.append([float(figure) for figure in figures])
        recorded += int(ranges)
    ours, tracy, reads = min(runs, key=lambda run: run[1] / run[0])  # the better for Tracy

    whole = stored_and_lost(folder) == (recorded, 0)
    cost = f"{ours:.1f} ns" + ("" if whole else " (LOSSES)")
    return [
        Row(
            WORK,
            cost,
            f"{name}: {ns:.1f} ns",
            f"{ours / ns:.2f}x the cost",
            f"at most {limit}x",
            whole and ours <= limit * ns,
        )
        for name, ns, limit in [("a Tracy zone", tracy, 1), ("two clock reads", reads, 1.6)]
    ]
