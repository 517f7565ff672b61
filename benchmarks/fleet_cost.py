"""What a fleet costs, for sizing it: through a real broker, and into a table that workers share."""

import multiprocessing
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import simulated_job
from benchmarks.harness import MB, Row, broker_in, in_fresh_process, memory_bytes
from gputrail.app.ingest import ingest
from gputrail.app.maintain import maintain
from gputrail.app.ship import ship
from gputrail.pipeline.source import Message
from gputrail.pipeline.worker import Worker
from gputrail.schemas.settings import Settings, load_settings
from gputrail.sinks.delta import Advance, DeltaStore

# Processes, steps a second in each, and seconds.
LOADS = {"busy": (16, 12, 60), "light": (200, 1, 60)}
COMMIT_SECONDS = 10


def _ship(settings: Settings) -> None:
    ship(settings, once=True)


def _ingest(settings: Settings) -> None:
    ingest(settings, once=True)


def _maintain(settings: Settings) -> None:
    maintain(DeltaStore(settings.store), threading.Event(), trust_clock=True)


def _cost(stage: Callable[[Settings], None], settings: Settings) -> tuple[float, int]:
    began = time.process_time()
    stage(settings)
    return time.process_time() - began, memory_bytes("VmHWM")


def _through_kafka(folder: Path, address: str, name: str) -> Iterator[Row]:
    ranks, steps, seconds = LOADS[name]
    spool, store = folder / name / "spool", folder / name / "store"
    settings = load_settings(spool=spool, store=store, kafka=address, kafka_topic=name)
    spooled = 0
    for rank, second, batch in simulated_job.batches(ranks, steps, seconds):
        (spool / f"{rank:032x}").mkdir(parents=True, exist_ok=True)
        spooled += (spool / f"{rank:032x}" / f"{second:012}.otlp").write_bytes(batch)
    os.sync()
    stages = {"shipper": _ship, "worker": _ingest, "compaction": _maintain}
    costs = {role: in_fresh_process(_cost, stage, settings) for role, stage in stages.items()}
    files = DeltaStore(store).data_files()
    spans = sum(file.rows or 0 for file in files if file.kind == "spans")
    assert spans == ranks * steps * seconds * simulated_job.SPANS_PER_STEP
    sizes = Counter(spool=spooled)
    sizes["Kafka"] = sum(log.stat().st_size for log in folder.glob(f"kafka/data/{name}-*/*.log"))
    for file in files:
        sizes["raw" if file.kind == "spans" else "totals"] += file.size_bytes

    yield Row(f"{ranks} processes at {spans // ranks // seconds:,} spans a second", "", "", "")
    for role, (cpu_seconds, peak_bytes) in costs.items():
        shown = f"{spans / cpu_seconds:,.0f} spans/CPU-s, {peak_bytes / MB:.0f} MB"
        yield Row(f"  {role}", shown, "", f"{ranks * seconds / cpu_seconds:,.0f} processes a core")
    for place, size in sizes.items():
        a_day = size / ranks / seconds * 86_400 / MB
        yield Row(f"  {place}", f"{size / spans:.1f} B a span", "", f"{a_day:,.0f} MB a day each")


class _OneBatchAtATime:
    """A source with a position, as a partition has, and next to nothing to decode."""

    def __init__(self, rank: int) -> None:
        self._key, self._position = f"source/{rank}", 0
        self._job, self._rank = simulated_job.Job("v1", 10**6, 10**4, ranks=1), rank

    def read(self, seconds: float) -> Iterator[Message]:
        yield Message("simulated", self._job.batch(self._rank, self._position))

    def advances(self) -> Mapping[str, Advance]:
        return {self._key: Advance(self._position or None, self._position + 1)}

    def acknowledge(self) -> None:
        self._position += 1

    def rewind(self) -> None:
        pass

    def caught_up(self) -> bool:
        return False


def _commit_flat_out(store: Path, rank: int, ready: Any) -> int:
    worker = Worker(DeltaStore(store), _OneBatchAtATime(rank), 0)
    worker.run_round()
    ready.wait()
    deadline = time.monotonic() + COMMIT_SECONDS
    while time.monotonic() < deadline:
        worker.run_round()
    return worker.ingested.batches - 2  # less the first, and the one that ended late


def _commit_rate(store: Path, workers: int) -> Row:
    DeltaStore.open_or_create(store)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(workers, context) as pool:
        ready = manager.Barrier(workers)
        jobs = [pool.submit(_commit_flat_out, store, rank, ready) for rank in range(workers)]
        commits = [job.result() for job in jobs]
    rate = f"{sum(commits) / COMMIT_SECONDS:.1f} commits/s"
    return Row(f"one table, {workers} worker(s)", rate, "", f"the slowest made {min(commits)}")


def run(folder: Path) -> list[Row]:
    with broker_in(folder / "kafka") as broker:
        rows = [row for name in LOADS for row in _through_kafka(folder, broker.address(), name)]
    return rows + [_commit_rate(folder / f"table-{count}", count) for count in (1, 2, 8)]
