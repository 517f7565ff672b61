"""How soon `gputrail hangs` names the faulty rank of a real gloo job, and whether it names others.

Each job is unmodified, under `gputrail run -- torchrun`, with the default settings.
`python -m benchmarks.hang_accuracy sleep size` runs only those faults, and `clean` the clean runs.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gputrail
from benchmarks.harness import Row, broker_in, forget_settings, print_rows
from gputrail.app.ingest import ingest
from gputrail.schemas.config.settings import load_settings
from tests.support.environments import link_gputrail
from tests.support.hung_jobs import REASONS, SHAPES, torchrun
from tests.support.torch_env import torch_python

CLEAN_RUNS, SAVE_SECONDS = 10, 12
TARGET_SECONDS, GIVE_UP_SECONDS, START_SECONDS = 15, 60, 300
_POLL_SECONDS = 0.5


class Job:
    def __init__(self, folder: Path, broker: str | None) -> None:
        self.folder, self.named = folder, set[tuple[int, str]]()
        folder.mkdir(parents=True)
        self._places = {"store": folder / "store", "spool": folder / "spool"}
        self._kafka = {"kafka": broker, "kafka_topic": folder.name} if broker else {}

    @contextmanager
    def running(self, variables: dict[str, str], *flags: str) -> Iterator[subprocess.Popen[bytes]]:
        settings = self._places | self._kafka
        variables = variables | {f"GPUTRAIL_{key.upper()}": str(v) for key, v in settings.items()}
        variables |= {"FOLDER": str(self.folder), "PYTHONPATH": str(link_gputrail(self.folder))}
        command = [sys.executable, "-m", "gputrail", "run", "--"]
        command += torchrun(torch_python(), variables["WORLD_SIZE"], *flags)
        with (
            (self.folder / "log").open("w") as log,
            subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log) as job,
        ):
            try:
                yield job
            finally:
                if job.poll() is None:
                    # torchrun would wait 30 s for a stopped rank to heed its SIGTERM.
                    for (pid,) in self._sql("SELECT pid FROM hangs WHERE reason = 'stopped'"):
                        with suppress(ProcessLookupError):
                            os.kill(pid, signal.SIGKILL)
                    job.terminate()

    def _sql(self, query: str) -> list[tuple[Any, ...]]:
        if self._kafka:
            ingest(load_settings(**self._places, **self._kafka), once=True)
        store_path, spool = self._places.values()
        with (
            gputrail.Store(store_path)
            if self._kafka
            else gputrail.open_store(store_path, spool=spool) as store
        ):
            return store.sql(query).fetchall()

    def look(self) -> set[tuple[int, str]]:
        time.sleep(_POLL_SECONDS)
        culprits = set(self._sql("SELECT rank, reason FROM hangs WHERE role = 'culprit'"))
        self.named |= culprits
        return culprits

    def wait_for_the_fault(self, job: subprocess.Popen[bytes]) -> float:
        """Returns when it began."""
        deadline, mark = time.time() + START_SECONDS, self.folder / "fault"
        while not mark.exists():
            assert job.poll() is None or mark.exists(), (self.folder / "log").read_text()
            assert time.time() < deadline, "the job did not reach its fault"
            time.sleep(0.1)
        return mark.stat().st_mtime


def _fault(folder: Path, fault: str, shape: str, broker: str | None) -> Row:
    job = Job(folder / f"{fault}-{list(SHAPES).index(shape)}-{bool(broker)}", broker)
    rank = int(SHAPES[shape]["FAULTY_RANK"])
    with job.running(SHAPES[shape] | {"FAULT": fault}) as process:
        began = job.wait_for_the_fault(process)
        while not job.look() and time.time() < began + GIVE_UP_SECONDS:
            pass
        seconds = time.time() - began
    is_right = job.look() == job.named == {(rank, REASONS[fault])}
    return Row(
        f"{fault} in rank {rank} of {shape}{', through Kafka' if broker else ''}",
        ", ".join(f"rank {number}: {reason}" for number, reason in sorted(job.named)) or "nobody",
        "",
        f"{seconds:.1f} s",
        f"only that rank, in {TARGET_SECONDS} s",
        is_right and seconds <= TARGET_SECONDS,
    )


def _clean_runs(folder: Path, count: int) -> Row:
    wrong: list[object] = []
    for number in range(count):
        job, shape = (
            Job(folder / f"clean-{number}", None),
            list(SHAPES.values())[number % len(SHAPES)],
        )
        variables = shape | {"FAULT": "restart", "SAVE_SECONDS": str(SAVE_SECONDS)}
        with job.running(variables, "--max-restarts=1") as process:
            job.wait_for_the_fault(process)
            while process.poll() is None:
                job.look()
        log = (job.folder / "log").read_text()
        assert process.returncode == 0, log
        job.look()
        if job.named or "culprit" in log:
            wrong.append(job.named or "in its log")
    work = f"{count} clean runs, with an elastic restart and checkpoints of {SAVE_SECONDS} s"
    return Row(
        work, f"{len(wrong)} named a rank", "", ", ".join(map(str, wrong)), "none", not wrong
    )


def run(
    folder: Path, chosen: Sequence[str] = (*REASONS, "clean"), clean_runs: int = CLEAN_RUNS
) -> list[Row]:
    faults = [fault for fault in REASONS if fault in chosen]
    rows = [_fault(folder, fault, shape, None) for shape in SHAPES for fault in faults]
    if faults:
        with broker_in(folder / "kafka") as broker:
            rows += [_fault(folder, fault, list(SHAPES)[-1], broker.address()) for fault in faults]
    return [*rows, _clean_runs(folder, clean_runs)] if "clean" in chosen else rows


if __name__ == "__main__":
    forget_settings()
    with tempfile.TemporaryDirectory(prefix="gputrail-bench-") as scratch:
        sys.exit(print_rows(run(Path(scratch), sys.argv[1:] or (*REASONS, "clean"))))
