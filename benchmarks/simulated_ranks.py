"""A simulated job of many ranks, each with a GPU and a step a second, as batches for the worker.

A rank sends a batch a minute, with its step records and a few spans for each step. One rank's
forward kernels are slower, and the others wait for it in their all-reduce.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from gputrail.pipeline.source import Message
from gputrail.pipeline.worker import Worker
from gputrail.schemas import native
from gputrail.sinks.storage.delta import Advance, DeltaStore
from tests.support import fleet, otlp

MS = 1_000_000
STEP_NS, STEPS_PER_BATCH = 1000 * MS, 60
RANKS_PER_HOST = 8

_HOST_MS = {"data": 5, "forward": 60, "backward": 120, "optimizer": 15}
_FORWARD_MS, _BACKWARD_MS, _SLOWER_MS, _IDLE_MS = 250, 500, 150, 20
_VARINT_BYTES = 10


def _rows(**numbers: np.ndarray | int) -> bytes:
    """Rows of native/otlp/step_rows.h, with each varint padded to one length."""
    places = sorted(map(native.STEP_COLUMNS.index, numbers))
    zigzags = [np.asarray(numbers[native.STEP_COLUMNS[place]], np.uint64) * 2 for place in places]
    present = np.uint64(sum(1 << place for place in places))
    values = np.stack(np.broadcast_arrays(present, *zigzags), axis=1)
    octets = values[..., None] >> (7 * np.arange(_VARINT_BYTES, dtype=np.uint64)) & 0x7F
    octets[..., :-1] |= 0x80
    return octets.astype(np.uint8).tobytes()


def step_records(
    record: dict[str, np.ndarray],
    phases: dict[str, np.ndarray],
    duration_ns: np.ndarray,
    compute_ns: np.ndarray,
    idle_ns: np.ndarray,
    cpu_ns: np.ndarray,
    run_queue_ns: np.ndarray,
) -> Span:
    """Steps with one GPU, which communicates whenever it neither computes nor idles."""
    exposed_ns = duration_ns - compute_ns - idle_ns
    rows = _rows(
        **record,
        **phases,
        step_count=1,
        duration_ns=duration_ns,
        other_ns=duration_ns - sum(phases.values()),
        cpu_ns=cpu_ns,
        run_queue_ns=run_queue_ns,
        rss_bytes=8 << 30,
    ) + _rows(
        **record,
        device=0,
        first_ns=record["start_ns"] + idle_ns,
        last_ns=record["start_ns"] + duration_ns,
        lead_in_ns=idle_ns,
        busy_ns=compute_ns + exposed_ns,
        compute_ns=compute_ns,
        comm_ns=exposed_ns,
        min_exposed_comm_ns=exposed_ns,
        idle_late_ns=idle_ns,
    )
    span = otlp.span("gputrail.steps", 0, int(record["start_ns"][-1]), kind="marker")
    span.attributes.add(key="gputrail.steps").value.bytes_value = rows
    return span


class Job:
    """The worker's source. `last_spans(rank)` gives the last of a job that still runs."""

    def __init__(
        self,
        ranks: int,
        minutes: int,
        start_ns: int,
        last_spans: Callable[[int], list[Span]] | None = None,
    ) -> None:
        self.slow_rank = ranks * 2 // 3
        self.end_ns = start_ns + minutes * STEPS_PER_BATCH * STEP_NS
        self._minutes, self._minute, self._start_ns = minutes, 0, start_ns
        self._last_spans = last_spans
        self._chance = np.random.default_rng(1)
        self._recorders = [
            fleet.Recorder(host=f"node{rank // RANKS_PER_HOST}", rank=rank) for rank in range(ranks)
        ]
        for recorder in self._recorders:
            recorder.resource["gputrail.run"] = "many-ranks"

    def _spans(self, steps: np.ndarray, forward_ms: int) -> list[Span]:
        kernels = [
            ("gemm_forward", "forward", forward_ms),
            ("gemm_backward", "backward", _BACKWARD_MS),
            ("ncclDevKernel_AllReduce", "backward", 1000 - forward_ms - _BACKWARD_MS - _IDLE_MS),
        ]
        ranges = [(name, name, ms) for name, ms in _HOST_MS.items()]
        spans = []
        for step in steps.tolist():
            for kind, events in (("range", ranges), ("kernel", kernels)):
                at_ns = self._start_ns + step * STEP_NS
                for name, path, ms in events:
                    spans.append(otlp.span(name, ms * MS, at_ns, kind=kind, path=path, step=step))
                    at_ns += ms * MS
        return spans

    def _records(self, steps: np.ndarray, forward_ms: int) -> Span:
        def about(ms: int) -> np.ndarray:
            return (ms * MS * self._chance.normal(1, 0.01, len(steps))).astype(np.int64)

        record = {"start_ns": self._start_ns + steps * STEP_NS, "step": steps}
        phases = {f"{name}_ns": about(ms) for name, ms in _HOST_MS.items()}
        duration_ns = STEP_NS + about(10) - 10 * MS
        compute_ns, idle_ns = about(forward_ms + _BACKWARD_MS), about(_IDLE_MS)
        return step_records(record, phases, duration_ns, compute_ns, idle_ns, about(900), about(1))

    def read(self, seconds: float) -> Iterator[Message]:
        if self.caught_up():
            return
        steps = np.arange(STEPS_PER_BATCH) + self._minute * STEPS_PER_BATCH
        is_last = self._minute == self._minutes - 1
        state = "stopped" if is_last and not self._last_spans else "running"
        at_ns = self._start_ns + (int(steps[-1]) + 1) * STEP_NS
        spans = {ms: self._spans(steps, ms) for ms in (_FORWARD_MS, _FORWARD_MS + _SLOWER_MS)}
        for rank, recorder in enumerate(self._recorders):
            forward_ms = _FORWARD_MS + (_SLOWER_MS if rank == self.slow_rank else 0)
            own = [self._records(steps, forward_ms)]
            if is_last and self._last_spans:
                own += self._last_spans(rank)
            batch = recorder.batch(
                *spans[forward_ms], *own, state=state, at_ns=at_ns, uncounted=len(own)
            )
            yield Message("simulated", batch)

    def advances(self) -> Mapping[str, Advance]:
        return {}

    def acknowledge(self) -> None:
        self._minute += 1

    def rewind(self) -> None:
        pass

    def caught_up(self) -> bool:
        return self._minute >= self._minutes


def fill(store: Path, job: Job) -> None:
    Worker(DeltaStore.open_or_create(store), job, 5).catch_up(threading.Event())
