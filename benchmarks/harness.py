"""What the benchmarks share: a result row, and measuring in a fresh process."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import gputrail

MB = 1_000_000

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    peer: str
    result: str
    target: str = ""
    met: bool = True


def in_fresh_process(function: Callable[..., _Result], *args: Any) -> _Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def memory_bytes(field: str) -> int:
    """A figure of /proc/self/status, such as VmRSS or its peak, VmHWM."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def stored_and_lost(folder: Path) -> tuple[int, int]:
    """Ingest the spool in `folder`, and count the executions stored and the events lost."""
    with gputrail.open_store(folder / "store", spool=folder / "spool") as store:
        [(stored, lost)] = store.sql(
            "SELECT (SELECT sum(execution_count) FROM node_stats),"
            "       (SELECT coalesce(sum(events), 0) FROM losses)"
        ).fetchall()
    return stored, lost
