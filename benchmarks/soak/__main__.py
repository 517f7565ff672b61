"""Runs the soak, prints its early and late figures, and exits with 1 if a target is missed."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gputrail
from benchmarks.harness import Row, broker_in, forget_settings, print_rows
from benchmarks.soak.watch import QUERIES, Series, watch
from gputrail.pipeline.maintenance.verify import verify
from gputrail.sinks.storage.delta import DeltaStore

_PARTS = 6  # the second is "early", as the first is the warm-up, and the last is "late"
_MEMORY_GROWTH, _TIME_GROWTH, _FILE_GROWTH = 1.1, 1.5, 1.25
_MAX_FILES = 200
_MAX_WAIT_SECONDS = 10


def _end(process: subprocess.Popen[str]) -> None:
    process.terminate()
    process.wait(120)


def _run(folder: Path, producers: int, seconds: float) -> tuple[Series, int]:
    """The readings, and the number of events that were recorded."""
    with ExitStack() as stack, (folder / "commits").open("w") as commits:

        def start(*arguments: str, **streams: Any) -> subprocess.Popen[str]:
            process = subprocess.Popen([sys.executable, "-m", *arguments], text=True, **streams)
            stack.callback(_end, process)
            return process

        os.environ.update(
            GPUTRAIL_KAFKA=stack.enter_context(broker_in(folder / "kafka")).address(),
            GPUTRAIL_SPOOL=str(folder / "spool"),
            GPUTRAIL_STORE=str(folder / "store"),
        )
        DeltaStore.open_or_create(folder / "store")
        shipper = start("gputrail", "ship", stdout=subprocess.DEVNULL)
        worker = start("benchmarks.soak.timed_worker", stdout=commits)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        jobs = [start("benchmarks.soak.producer", str(rank), **pipes) for rank in range(producers)]
        pids = {"shipper": [shipper.pid], "worker": [worker.pid], "producer": [j.pid for j in jobs]}
        series = watch(folder / "store", pids, seconds)
        recorded = sum(int(job.communicate()[0]) for job in jobs)
        _end(shipper), _end(worker)
        assert start("gputrail", "ingest", "--once", stdout=subprocess.DEVNULL).wait() == 0
    lines = [line.split() for line in (folder / "commits").read_text().splitlines()]
    series["commit"] = [(float(at[1]), float(at[2]) * 1000) for at in lines if at[0] == "commit"]
    return series, recorded


def _parts(readings: list[tuple[float, float]]) -> list[list[float]]:
    began, length = readings[0][0], (readings[-1][0] - readings[0][0]) / _PARTS
    parts: list[list[float]] = [[] for _ in range(_PARTS)]
    for at, value in readings:
        parts[min(int((at - began) / length), _PARTS - 1)].append(value)
    return parts


def _rows(series: Series) -> Iterator[Row]:
    def by_part(name: str, summary: Callable[[list[float]], float]) -> tuple[str, list[float]]:
        values = [summary(part) for part in _parts(series[name])]
        return " ".join(f"{value:.1f}".removesuffix(".0") for value in values), values

    def flat(work: str, name: str, growth: float) -> Row:
        shown, values = by_part(name, statistics.median)
        ratio = values[-1] / values[1]
        return Row(work, shown, "", f"{ratio:.2f}x", f"at most {growth}x", ratio <= growth)

    for role in ("producer", "shipper", "worker"):
        yield flat(f"{role}'s memory, MB", role, _MEMORY_GROWTH)
    yield Row("  at most, as it merges", by_part("worker, often", max)[0], "", "")
    yield flat("a commit, ms", "commit", _TIME_GROWTH)
    for name in QUERIES:
        yield flat(f"{name}, ms", name, _TIME_GROWTH)
    shown, values = by_part("files in use", max)
    yield Row("most files in use", shown, "", "", f"under {_MAX_FILES}", max(values) < _MAX_FILES)
    yield flat("data files on disk", "files on disk", _FILE_GROWTH)
    yield Row("most files in the log", by_part("files of the log", max)[0], "", "")
    shown, values = by_part("wait", max)
    middle = statistics.median(wait for _, wait in series["wait"])
    met = max(values) <= _MAX_WAIT_SECONDS
    yield Row("longest wait, s", shown, "", f"usually {middle:.1f}", f"{_MAX_WAIT_SECONDS} s", met)


def _accounts(store: Path, recorded: int) -> Row:
    with gputrail.Store(store) as opened:
        [(stored, lost)] = opened.sql(
            "SELECT count(*), (SELECT count(*) FROM losses) FROM spans"
        ).fetchall()
    verdict = verify(DeltaStore(store))
    is_sound = not verdict.damaged and not verdict.disagreements
    result = f"{lost} losses, verify " + ("passes" if is_sound else "FAILS")
    met = stored == recorded and not lost and is_sound
    return Row("events", f"{stored:,} of {recorded:,}", "", result, "all, once", met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--producers", type=int, default=50)
    parser.add_argument("--readings", type=Path, help="write every reading here, as JSON")
    options = parser.parse_args()
    forget_settings()
    with tempfile.TemporaryDirectory(prefix="gputrail-soak-") as scratch:
        series, recorded = _run(Path(scratch), options.producers, options.minutes * 60)
        if options.readings:
            options.readings.write_text(json.dumps(series))
        rows = [*_rows(series), _accounts(Path(scratch, "store"), recorded)]
    print(f"By sixths of {options.minutes:g} minutes. A ratio is of the last to the second.")
    return print_rows(rows)


if __name__ == "__main__":
    sys.exit(main())
