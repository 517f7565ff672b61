"""How often `stragglers` is right about real DDP jobs on gloo."""

import json
import os
import subprocess
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import gputrail
from benchmarks.harness import Row
from tests import ROOT
from tests.support.environments import link_gputrail
from tests.support.torch_env import torch_python

RUNS, LEAST_RIGHT = 20, 19
_PHASES = ("forward", "backward", "data")


def run(folder: Path) -> list[Row]:
    """A shared machine's cores differ in speed, so only a paced job is known to be even."""
    unpaced = _judge(folder / "unpaced", "unpaced")
    return _judge(folder / "paced", "paced") + [replace(r, target="", met=True) for r in unpaced]


def _judge(folder: Path, pacing: str, runs: int = RUNS) -> list[Row]:
    folder.mkdir(parents=True)
    plan: dict[str, str | None] = {}
    for number, phase in enumerate(islice(cycle(_PHASES), runs)):
        plan |= {f"slow-{number}": phase, f"even-{number}": None}
    variables = {
        "PYTHONPATH": f"{link_gputrail(folder)}{os.pathsep}{ROOT}",
        "GPUTRAIL_SPOOL": str(folder / "spool"),
        "GPUTRAIL_STORE": str(folder / "store"),
    }
    command = [torch_python(), "-m", "benchmarks.straggler_job", json.dumps(plan), pacing]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    with gputrail.open_store(folder / "store", spool=folder / "spool") as store:
        judged = store.sql(
            """SELECT run, list([verdict, extra_phase] ORDER BY rank), coalesce(max(late_share), 0)
               FROM stragglers GROUP BY run"""
        ).fetchall()
    assert len(judged) == len(plan)
    rows = []
    for kind, work in [("slow", "a rank 10% slower, with its phase"), ("even", "an even job")]:
        right, shares = 0, []
        for name, ranks, share in judged:
            if name.startswith(kind):
                last = ["late", plan[name]] if plan[name] else ["on time", None]
                right += ranks == [["on time", None], last]
                shares.append(share)
        rows.append(
            Row(
                f"stragglers, {pacing}: {work}",
                f"right in {right} of {runs} runs",
                "",
                f"behind by {min(shares):.1%} to {max(shares):.1%}",
                f"{LEAST_RIGHT} of {RUNS}",
                right * RUNS >= LEAST_RIGHT * runs,
            )
        )
    return rows
