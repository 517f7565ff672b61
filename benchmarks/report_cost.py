"""Whole commands: how soon a small one ends, and the memory of those that sort raw events."""

import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import gputrail
from benchmarks import simulated_job
from benchmarks.harness import MB, Row, in_fresh_process
from benchmarks.many_ranks_cost import measure_once
from gputrail.pipeline.worker import Worker
from gputrail.sinks.storage.delta import DeltaStore

ROUNDS = 21
MAX_TIMES_DUCKDB, MAX_GROWTH = 2.5, 1.3
RANKS, SPANS_A_SECOND, SECONDS, ALLOCATIONS = 8, 3468, 72, 200_000
_PEER = "import duckdb; duckdb.sql('SELECT 1').fetchall()"


def _places(folder: Path) -> dict[str, str]:
    return {"GPUTRAIL_STORE": str(folder / "store"), "GPUTRAIL_SPOOL": str(folder / "spool")}


def on_a_small_store(folder: Path) -> list[Row]:
    # Both sides have their bytecode, as they do once pip has installed them.
    variables = os.environ | _places(folder) | {"PYTHONDONTWRITEBYTECODE": ""}

    def nanoseconds(*arguments: str) -> int:
        began = time.perf_counter_ns()
        subprocess.run([sys.executable, *arguments], env=variables, capture_output=True, check=True)
        return time.perf_counter_ns() - began

    nanoseconds("-m", "gputrail", "demo")
    commands = [("-c", _PEER), ("-m", "gputrail", "top"), ("-m", "gputrail", "runs")]
    tries = [[nanoseconds(*command) for command in commands] for _ in range(ROUNDS)]
    peer, *ours = map(statistics.median, zip(*tries, strict=True))
    return [
        Row(
            f"{report} on the demo's store",
            f"{own / 1e6:.0f} ms",
            f"DuckDB's SELECT 1: {peer / 1e6:.0f} ms",
            f"{own / peer:.2f}x the time",
            f"at most {MAX_TIMES_DUCKDB}x",
            own <= MAX_TIMES_DUCKDB * peer,
        )
        for report, own in zip(("top", "runs"), ours, strict=True)
    ]


def _fill_with_kernels(folder: Path, times: int) -> None:
    seconds = times * SECONDS
    job = simulated_job.Job("v1", RANKS * SPANS_A_SECOND * seconds, seconds, RANKS)
    Worker(DeltaStore.open_or_create(folder / "store"), job, 5).catch_up(threading.Event())


def _fill_with_allocations(folder: Path, times: int) -> None:
    os.environ.update(_places(folder), GPUTRAIL_EVENT_BUDGET="0")
    gputrail.start()
    addresses = range(4096, 4096 * 1001, 4096)
    for _ in range(times * ALLOCATIONS // len(addresses)):
        for layer in range(100):
            with gputrail.range(f"layer{layer}"):
                for address in addresses[layer::100]:
                    gputrail.register_allocation(address, 1 << 20, "activations", device=0)
        for address in addresses:
            gputrail.unregister_allocation(address)
        gputrail.step()
        time.sleep(0.002)
    gputrail.stop()
    with gputrail.open_store() as store:
        assert store.rows("SELECT count(*) FROM allocations") == [(times * ALLOCATIONS,)]


def _growth(folder: Path, report: str, fill: Callable[[Path, int], None]) -> Row:
    costs = []
    for times in (1, 10):
        in_fresh_process(fill, folder / f"{report}-{times}", times)
        costs.append(measure_once(folder / f"{report}-{times}", report, "table"))
    few, many = (cost.peak_bytes for cost in costs)
    return Row(
        f"{report} on ten times the raw events",
        f"{few // MB} and {many // MB} MB; "
        f"{costs[0].cpu_seconds:.1f} and {costs[1].cpu_seconds:.1f} CPU-s",
        "",
        f"{many / few:.2f}x the memory",
        f"at most {MAX_GROWTH}x",
        many <= MAX_GROWTH * few,
    )


def on_more_events(folder: Path) -> list[Row]:
    fills = {"timeline": _fill_with_kernels, "memory": _fill_with_allocations}
    return [_growth(folder, report, fill) for report, fill in fills.items()]
