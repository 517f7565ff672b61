"""The pipeline's stages, each run once over all that waits, in a new process."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import in_fresh_process, memory_bytes
from gputrail.app.ingest import ingest
from gputrail.app.maintain import maintain
from gputrail.app.ship import ship
from gputrail.schemas.config.settings import Settings
from gputrail.sinks.storage.delta import DeltaStore

_STAGES: dict[str, Callable[[Settings], object]] = {
    "shipper": lambda settings: ship(settings, once=True),
    "worker": lambda settings: ingest(settings, once=True),
    "compaction": lambda settings: maintain(
        DeltaStore(settings.store), threading.Event(), trust_clock=True, delete_now=True
    ),
}


def _run(stage: str, settings: Settings) -> tuple[float, int]:
    began = time.process_time()
    _STAGES[stage](settings)
    return time.process_time() - began, memory_bytes("VmHWM")


def cost(stage: str, settings: Settings) -> tuple[float, int]:
    """Its CPU seconds and peak bytes."""
    return in_fresh_process(_run, stage, settings)


def topic_bytes(broker: Path, topic: str) -> int:
    return sum(log.stat().st_size for log in broker.glob(f"data/{topic}-*/*.log"))
