"""From a PyTorch trace to its first answer, beside Holistic Trace Analysis loading it."""

import logging
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import kineto_trace
from benchmarks.harness import MB, Row, in_fresh_process, memory_bytes
from tests.support.environments import environment

SMALL, LARGE = 200 * MB, 2000 * MB
TRIES = 3
REPORTS = ["path_tree", "gpu_timeline", "gpu_late_ranges"]


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    peak_bytes: int
    kernels: int
    kernel_ns: int | None = None


def ours(trace: Path) -> Cost:
    from gputrail.app.import_files import import_files
    from gputrail.schemas.config.settings import load_settings
    from gputrail.sinks.query.store import Store

    folder = trace.parent.parent / "store"
    shutil.rmtree(folder, ignore_errors=True)
    began = time.perf_counter()
    import_files(load_settings(store=folder), [trace], None, None, lambda *_: None)
    with Store(folder) as store:
        [(kernels, kernel_ns)] = store.sql(
            "SELECT sum(execution_count), sum(total_time_ns) FROM node_stats WHERE kind = 'kernel'"
        ).fetchall()
    return Cost(time.perf_counter() - began, memory_bytes("VmHWM"), kernels, kernel_ns)


def report(store_folder: Path, view: str) -> tuple[float, int]:
    """The CPU seconds and the peak bytes that it takes to read all of a view."""
    from gputrail.sinks.query.store import Store

    with Store(store_folder) as store:
        began = time.process_time()
        assert store.sql(f"FROM {view}").to_arrow_table()
        return time.process_time() - began, memory_bytes("VmHWM")


def peer(trace: Path, packages: Path) -> Cost:
    sys.path.insert(0, str(packages))
    from hta.trace_analysis import TraceAnalysis  # type: ignore[import-not-found]

    logging.disable(logging.WARNING)
    began = time.perf_counter()
    loaded = TraceAnalysis(trace_dir=str(trace.parent), include_last_profiler_step=True)
    seconds = time.perf_counter() - began
    return Cost(seconds, memory_bytes("VmHWM"), int((loaded.t.get_trace(0)["stream"] > 0).sum()))


def _peers_packages() -> Path:
    """All that it imports. Its package also asks for JupyterLab and pytest."""
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target"]
    return environment(
        "hta",
        lambda folder: [
            [*install, folder, "pandas<3", "networkx", "plotly", "pydot", "pyyaml", "psutil"],
            [*install, folder, "--no-deps", "HolisticTraceAnalysis==0.5.0"],
        ],
    )


def run(folder: Path) -> list[Row]:
    packages = _peers_packages()
    trace = folder / "traces" / "rank-0.json"
    trace.parent.mkdir(parents=True)

    written = kineto_trace.write(trace, SMALL)
    tries = [
        (in_fresh_process(ours, trace), in_fresh_process(peer, trace, packages))
        for _ in range(TRIES)
    ]
    small, other = (min(costs) for costs in zip(*tries, strict=True))
    assert (small.kernels, small.kernel_ns) == written
    assert other.kernels == small.kernels

    written = kineto_trace.write(trace, LARGE)
    large = min(in_fresh_process(ours, trace) for _ in range(TRIES))
    assert (large.kernels, large.kernel_ns) == written
    reports = {view: in_fresh_process(report, folder / "store", view) for view in REPORTS}
    shutil.rmtree(folder)

    sooner, growth = other.seconds / small.seconds, large.seconds / small.seconds
    return [
        Row(
            "200 MB of Kineto JSON, until queried",
            f"{small.seconds:.2f} s",
            f"HTA's load: {other.seconds:.1f} s",
            f"{sooner:.1f}x sooner",
            "15x",
            sooner >= 15,
        ),
        Row(
            "  peak memory",
            f"{small.peak_bytes / MB:.0f} MB",
            f"HTA: {other.peak_bytes / MB:.0f} MB",
            f"{small.peak_bytes / other.peak_bytes:.2f} of it",
            "a third",
            small.peak_bytes * 3 <= other.peak_bytes,
        ),
        Row(
            "  the same with 2 GB",
            f"{large.seconds:.1f} s, {large.peak_bytes / MB:.0f} MB",
            "",
            f"{growth:.1f}x the time",
            "11x, under 1 GB",
            growth <= 11 and large.peak_bytes < 1000 * MB,
        ),
        *(
            Row(
                f"  {view}, on its {large.kernels:,} kernels",
                f"{seconds:.1f} CPU-s, {peak_bytes / MB:.0f} MB",
                "",
                "",
            )
            for view, (seconds, peak_bytes) in reports.items()
        ),
    ]
