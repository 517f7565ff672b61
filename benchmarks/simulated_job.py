"""A simulated training job of any size, as OTLP batches that go through the real pipeline.

Protobuf would take half an hour over 100M spans. So one step is encoded once, with a stand-in for
each number that varies, and NumPy writes the numbers into copies of it.
"""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span

from gputrail.pipeline.source import Message
from gputrail.pipeline.worker import Worker
from gputrail.sinks.delta import Advance, DeltaStore
from tests.support.otlp import key_values

SERVICE = "trainer"
RANKS = 4
START_NS = 1_790_000_000 * 10**9
SECONDS_PER_COMMIT = 60

_OPERATORS = {
    "qkv_proj": ("gemm_bf16_256x128", 420),
    "attention": ("flash_attention", 610),
    "out_proj": ("gemm_bf16_128x128", 170),
    "norm": ("rms_norm", 45),
    "mlp": ("gemm_bf16_256x256", 780),
}
_LAYERS = 8
_LAUNCH_NS, _OPERATOR_NS = 9_000, 60_000


@dataclass
class _Step:
    """One step's spans. Each array has an item for each, in the order in which they were added."""

    spans: list[Span] = field(default_factory=list)
    plan: list[tuple[int, int, int]] = field(default_factory=list)  # start, end, correlation

    def add(
        self, kind: str, name: str, start: int, end: int, call: int = 0, **ours: object
    ) -> None:
        mark = len(self.spans)
        ours |= {"kind": kind, "step": _varint_mark(mark, 0)}
        if call:
            ours["correlation_id"] = _varint_mark(mark, 1)
        self.plan.append((start, end, call))
        self.spans.append(
            Span(
                name=name,
                trace_id=b"simulated traces",
                span_id=_fixed_mark(mark, 0).to_bytes(8, "little"),
                start_time_unix_nano=_fixed_mark(mark, 1),
                end_time_unix_nano=_fixed_mark(mark, 2),
                attributes=key_values({f"gputrail.{key}": value for key, value in ours.items()}),
            )
        )


def _fixed_mark(span: int, which: int) -> int:
    return 0x7ABC_DEF1_2300_0000 + span * 4 + which


def _varint_mark(span: int, which: int) -> int:
    return 2**41 + 0x5A5A_000000 + span * 4 + which


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def _field(number: int, body: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(body)) + body


def _make_step() -> _Step:
    step, host, gpu = _Step(), 1_500_000, 0

    def launch(path: str, kernel: str, microseconds: float, stream: int = 7) -> None:
        nonlocal host, gpu
        call, called = len(step.spans) + 1, host + 20_000
        step.add("runtime", "cudaLaunchKernel", called, called + _LAUNCH_NS, call, path=path)
        start = max(gpu, called + _LAUNCH_NS) + 2000
        end = start + int(microseconds * 1000)
        step.add("kernel", kernel, start, end, call, path=path, device=0, stream=stream)
        name, self_ns = path.rpartition("/")[2], _OPERATOR_NS
        step.add("range", name, host, host + _OPERATOR_NS, path=path, self_ns=self_ns)
        host += _OPERATOR_NS + 150_000
        gpu = end if stream == 7 else gpu

    def memory(kind: str, at: int, in_use: int) -> None:
        sizes = {"bytes": 3 << 30, "in_use_bytes": in_use, "address": 4096, "device": 0}
        step.add(kind, "activations", at, at, **sizes)

    step.add("range", "load_batch", 0, host, path="train_step/load_batch")
    memory("alloc", host, 21 << 30)
    for phase, scale in (("forward", 0.6), ("backward", 1.1)):
        began = host
        for layer in range(_LAYERS):
            layer_began, path = host, f"train_step/{phase}/layer{layer}"
            for operator, (kernel, microseconds) in _OPERATORS.items():
                launch(f"{path}/{operator}", f"{kernel}_{phase}", microseconds * scale)
            if phase == "backward":
                launch(f"{path}/all_reduce", "ncclDevKernel_AllReduce", 500, stream=20)
            step.add("range", f"layer{layer}", layer_began, host, path=path, self_ns=750_000)
        step.add("range", phase, began, host, path=f"train_step/{phase}", self_ns=0)
    launch("train_step/optimiser", "fused_adam", 1400)
    memory("free", host, 18 << 30)
    step.add("range", "train_step", 0, gpu + 50_000, path="train_step", self_ns=gpu - host)
    return step


SPANS_PER_STEP = len(_make_step().spans)


class Job:
    """The worker's source: a batch from each rank for each second, and a commit for each minute."""

    def __init__(self, version: str, spans: int, seconds: int, ranks: int = RANKS) -> None:
        step = _make_step()
        self.spans_per_step = len(step.spans)
        self.steps = -(-spans // (ranks * len(step.spans)))
        self._ranks = ranks
        self._version, self._seconds, self._second = version, seconds, 0
        self._chance = np.random.default_rng(1)
        self._starts, self._ends, self._calls = np.array(step.plan).T
        encoded = ScopeSpans(spans=step.spans).SerializeToString()
        self._template = np.frombuffer(encoded, np.uint8)
        marks = range(len(step.spans))
        self._fixed = [
            np.array([encoded.index(_fixed_mark(n, which).to_bytes(8, "little")) for n in marks])
            for which in range(3)
        ]
        self._varints = [
            np.array([encoded.find(_varint(_varint_mark(n, which))) for n in marks])
            for which in range(2)
        ]
        thread = ScopeSpans()
        thread.scope.attributes.extend(key_values({"thread.id": 1, "thread.name": "MainThread"}))
        self._scope = thread.SerializeToString()

    def _spans(self, rank: int, steps: np.ndarray) -> bytes:
        # Time runs at a pace that varies within and between steps, so nesting and order hold.
        times = np.unique(np.concatenate([self._starts, self._ends]))
        pace = self._chance.lognormal(0, 0.15, (len(steps), len(times)))
        pace *= self._chance.lognormal(0, 0.03, (len(steps), 1))
        pace *= 1 + 0.05 * np.sin(steps[:, None] / self.steps * 9)
        pace[:, 1] *= 1 + self._chance.pareto(3, len(steps)).clip(
            0, 4
        )  # the loader stalls at times
        began = START_NS + steps * (self._seconds * 10**9 // self.steps)
        warped = began[:, None] + np.cumsum(np.diff(times, prepend=0) * pace, 1).astype(np.int64)
        numbers = steps[:, None] * self.spans_per_step

        copies = np.tile(self._template, (len(steps), 1))
        fixed = [
            (numbers + np.arange(self.spans_per_step) + (rank + 1 << 48)).byteswap(),
            *(warped[:, np.searchsorted(times, at)] for at in (self._starts, self._ends)),
        ]
        for places, values in zip(self._fixed, fixed, strict=True):
            octets = np.ascontiguousarray(values).view(np.uint8)
            copies[:, (places[:, None] + np.arange(8)).ravel()] = octets
        varints = np.broadcast_arrays(steps[:, None], numbers + self._calls)
        for places, values in zip(self._varints, varints, strict=True):
            for octet in range(6):  # padded to the stand-in's length, as protobuf allows
                seven = values[:, places >= 0] >> 7 * octet & 0x7F
                copies[:, places[places >= 0] + octet] = seven | (0x80 if octet < 5 else 0)
        return copies.tobytes()

    def batch(self, rank: int, second: int) -> bytes:
        first, last = (-(-self.steps * at // self._seconds) for at in (second, second + 1))
        state = "stopped" if second == self._seconds - 1 else "running"
        beat = {"kind": "heartbeat", "sequence": second, "state": state}
        ours = beat | {"events_before": first * self.spans_per_step}
        batch = ResourceSpans()
        labels = {"service.name": SERVICE, "service.version": self._version, "host.name": "node1"}
        process = {"gputrail.process": f"{self._version}-{rank}", "gputrail.rank": rank}
        batch.resource.attributes.extend(key_values(labels | process | {"gputrail.format": 1}))
        at = START_NS + (second + 1) * 10**9
        batch.scope_spans.add().spans.add(
            name="heartbeat",
            start_time_unix_nano=at,
            end_time_unix_nano=at,
            attributes=key_values({f"gputrail.{key}": value for key, value in ours.items()}),
        )
        spans = _field(2, self._scope + self._spans(rank, np.arange(first, last)))
        return _field(1, batch.SerializeToString() + spans)

    def read(self, seconds: float) -> Iterator[Message]:
        for second in range(self._second, min(self._second + SECONDS_PER_COMMIT, self._seconds)):
            for rank in range(self._ranks):
                yield Message("simulated", self.batch(rank, second))

    def advances(self) -> Mapping[str, Advance]:
        return {}

    def acknowledge(self) -> None:
        self._second += SECONDS_PER_COMMIT

    def rewind(self) -> None:
        pass

    def caught_up(self) -> bool:
        return self._second >= self._seconds


def batches(ranks: int, steps_per_second: int, seconds: int) -> Iterator[tuple[int, int, bytes]]:
    """Each with its rank and second."""
    job = Job("v42", ranks * steps_per_second * seconds * SPANS_PER_STEP, seconds, ranks)
    for second in range(seconds):
        yield from ((rank, second, job.batch(rank, second)) for rank in range(ranks))


def fill(store: Path, spans: int, seconds: int, version: str = "v42") -> int:
    """Store at least this many spans, spread evenly over the time. Returns how many."""
    worker = Worker(DeltaStore.open_or_create(store), Job(version, spans, seconds), 5)
    worker.catch_up(threading.Event())
    return worker.ingested.events
