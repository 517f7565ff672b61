"""What recording its collectives adds to a DDP step, beside the same step on a plain group."""

import json
import os
import statistics
import subprocess
from pathlib import Path

import gputrail
from benchmarks.harness import Row, median_and_interval, stored_and_lost
from tests import ROOT
from tests.support.environments import link_gputrail
from tests.support.torch_env import torch_python

TURNS = 2000
MAX_PERCENT = 0.5


def run(folder: Path, turns: int = TURNS) -> list[Row]:
    folder.mkdir()
    variables = {
        "PYTHONPATH": f"{link_gputrail(folder)}{os.pathsep}{ROOT}",
        "GPUTRAIL_SPOOL": str(folder / "spool"),
    }
    command = [torch_python(), "-m", "benchmarks.collectives_job", str(folder / "meet"), str(turns)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)

    assert stored_and_lost(folder)[1] == 0
    with gputrail.Store(folder / "store") as store:
        recorded = store.sql(
            """SELECT process_group, median(calls)::INTEGER FROM (
                   SELECT process_group, count(*) AS calls FROM collectives
                   WHERE rank = 0 AND path LIKE 'backward/%' GROUP BY process_group, step
               ) GROUP BY process_group"""
        ).fetchall()
    [(group, buckets)] = recorded
    assert group == found["followed"]

    slower, low, high = median_and_interval([100 * (on / off - 1) for off, on in found["steps"]])
    step_ms = 1000 * statistics.median(off for off, _ in found["steps"])
    added, least, most = median_and_interval([1e6 * (on - off) for off, on in found["calls"]])
    call_us = 1e6 * statistics.median(off for off, _ in found["calls"])
    return [
        Row(
            f"a DDP step with {buckets} all-reduces, on two gloo ranks",
            f"{slower:.2f}% longer",
            f"not followed: {step_ms:.0f} ms",
            f"95% interval {low:.2f}% to {high:.2f}%",
            f"under {MAX_PERCENT}%",
            high < MAX_PERCENT,
        ),
        Row(
            "an all-reduce of one number",
            f"{added:.1f} us longer",
            f"not followed: {call_us:.0f} us",
            f"95% interval {least:.1f} to {most:.1f} us",
        ),
    ]
