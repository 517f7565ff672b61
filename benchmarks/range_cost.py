"""What one `with` block costs the thread that runs it."""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nvtx

import gputrail
from benchmarks.harness import Row, in_fresh_process, stored_and_lost
from benchmarks.otel_peer import batching_provider

ROUNDS = 31
RANGES = 50_000


def _ns_each(make: Callable[[str], Any], count: int) -> float:
    began = time.perf_counter_ns()
    for _ in range(count):
        with make("n"):
            pass
    return (time.perf_counter_ns() - began) / count


def _measure(folder: Path) -> dict[str, float]:
    assert not os.environ.get("NVTX_INJECTION64_PATH"), "NVTX must have no tool attached"
    os.environ["GPUTRAIL_DISABLE"] = "nvtx"  # or gputrail would become that tool
    provider, _ = batching_provider()
    span = provider.get_tracer("peer").start_as_current_span

    assert gputrail.start(spool=folder / "spool")
    samples: dict[str, list[float]] = {"ours": [], "drain": [], "nvtx": [], "otel": []}
    for _ in range(ROUNDS):  # in turns, so that all see the same machine
        others_before = time.process_time_ns() - time.thread_time_ns()
        samples["ours"].append(_ns_each(gputrail.range, RANGES))
        gputrail.flush()
        others = time.process_time_ns() - time.thread_time_ns() - others_before
        samples["drain"].append(others / RANGES)
        samples["nvtx"].append(_ns_each(nvtx.annotate, RANGES))
        samples["otel"].append(_ns_each(span, 2000))
        provider.force_flush()
    gputrail.stop()
    return {name: statistics.median(values) for name, values in samples.items()}


def run(folder: Path) -> list[Row]:
    ns = in_fresh_process(_measure, folder)
    # A dropped range is cheaper than a recorded one, so the figure counts only if none was.
    whole = stored_and_lost(folder) == (ROUNDS * RANGES, 0)
    work, ours = 'with gputrail.range("n")', f"{ns['ours']:.0f} ns" + ("" if whole else " (LOSSES)")
    rows = []
    for peer, name, target in [
        ("nvtx", "nvtx.annotate, no tool", 4),
        ("otel", "OTel SDK span", 100),
    ]:
        ratio = ns[peer] / ns["ours"]
        peer_text = f"{name}: {ns[peer]:,.0f} ns"
        met = whole and ratio >= target
        rows.append(Row(work, ours, peer_text, f"{ratio:.1f}x cheaper", f"{target}x", met))
    rows.append(Row("  its drain thread's CPU", f"{ns['drain']:.0f} ns", "", ""))
    return rows
