"""A simulated training job of any size, as OTLP batches that go through the real pipeline.

Protobuf would take half an hour over 100M spans. So one step is encoded once, with a stand-in for
each number that varies, and NumPy writes the numbers into copies of it.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, Span

from benchmarks.simulated_steps import Event, small_step
from gputrail.pipeline.source import Message
from gputrail.pipeline.worker import Worker
from gputrail.sinks.storage.delta import Advance, DeltaStore
from tests.support.otlp import key_values

SERVICE = "trainer"
RANKS = 4
START_NS = 1_790_000_000 * 10**9

SPANS_PER_STEP = len(small_step())

_SECTION_SPANS = 300
_BATCH_BYTES = 900_000


def _sections(step: list[Event]) -> Iterator[tuple[int, bytes]]:
    """Fields of a ResourceSpans, each with the number of its spans, which are one thread's."""
    threads: dict[str, list[Span]] = defaultdict(list)
    for mark, event in enumerate(step):
        ours = event.attributes | {"step": _varint_mark(mark, 0)}
        ours |= {"kind": event.kind} if event.kind != "range" else {}
        ours |= {"correlation_id": _varint_mark(mark, 1)} if event.call else {}
        ids = [_fixed_mark(mark, which).to_bytes(8, "little") for which in range(6)]
        span = Span(
            name=event.name,
            kind=Span.SPAN_KIND_INTERNAL,
            trace_id=ids[0] + ids[1],
            span_id=ids[2],
            parent_span_id=ids[3] if event.parent else b"",
            start_time_unix_nano=_fixed_mark(mark, 4),
            end_time_unix_nano=_fixed_mark(mark, 5),
            attributes=key_values({f"gputrail.{key}": value for key, value in ours.items()}),
        )
        threads[event.thread].append(span)
    for number, (name, spans) in enumerate(threads.items(), 1):
        shared = {"gputrail.kind": "range", "thread.id": number, "thread.name": name}
        for at in range(0, len(spans), _SECTION_SPANS):
            own, section = spans[at : at + _SECTION_SPANS], ResourceSpans()
            section.scope_spans.add(spans=own).scope.attributes.extend(key_values(shared))
            yield len(own), section.SerializeToString()


def _fixed_mark(span: int, which: int) -> int:
    return 0x7ABC_DEF1_2300_0000 + span * 8 + which


def _varint_mark(span: int, which: int) -> int:
    return 2**41 + 0x5A5A_000000 + span * 4 + which


def varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def _places(encoded: bytes, span: int) -> list[int]:
    """Of a span's stand-ins; -1 for one that it lacks."""
    marks = [_fixed_mark(span, which).to_bytes(8, "little") for which in range(6)]
    marks += [varint(_varint_mark(span, which)) for which in range(2)]
    at = encoded.index(marks[0])
    return [encoded.find(mark, at, at + 10_000) for mark in marks]


def _field(number: int, body: bytes) -> bytes:
    return varint(number << 3 | 2) + varint(len(body)) + body


class Job:
    """The worker's source: batches from each rank for each second, and a commit for each minute."""

    seconds_per_commit = 60

    def __init__(
        self,
        version: str,
        spans: int,
        seconds: int,
        ranks: int = RANKS,
        model: Callable[[], list[Event]] = small_step,
    ) -> None:
        step = model()
        self.spans_per_step = len(step)
        self.steps = -(-spans // (ranks * len(step)))
        self.ranks = ranks
        self._version, self.seconds, self._second = version, seconds, 0
        self._chance = np.random.default_rng(1)
        plan = np.array([(event.start_ns, event.end_ns, event.call) for event in step])
        self._starts, self._ends, self._calls = plan.T
        # The recorder numbers a range as it begins, and kernels when they are handed over.
        is_kernel = [event.kind == "kernel" for event in step]
        self._ids = np.argsort(np.lexsort((-self._ends, self._starts, is_kernel))) + 1
        ranges = zip(step, self._ids, strict=True)
        by_path = {e.attributes["path"]: number for e, number in ranges if e.kind == "range"}
        self._parents = np.array([by_path.get(event.parent, 0) for event in step])
        self._counts, sections = zip(*_sections(step), strict=True)
        self._cuts = list(pairwise(accumulate(map(len, sections), initial=0)))
        encoded = b"".join(sections)
        self._template = np.frombuffer(encoded, np.uint8)
        places = np.array([_places(encoded, mark) for mark in range(len(step))]).T
        self._fixed, self._varints = places[:6], places[6:]
        self._sequences, self._events = [0] * ranks, [0] * ranks

    def _spans(self, rank: int, steps: np.ndarray) -> np.ndarray:
        # Time runs at a pace that varies within and between steps, so nesting and order hold.
        times = np.unique(np.concatenate([self._starts, self._ends]))
        pace = self._chance.lognormal(0, 0.15, (len(steps), len(times)))
        pace *= self._chance.lognormal(0, 0.03, (len(steps), 1))
        pace *= 1 + 0.05 * np.sin(steps[:, None] / self.steps * 9)
        pace[:, 1] *= 1 + self._chance.pareto(3, len(steps)).clip(
            0, 4
        )  # the loader stalls at times
        began = START_NS + steps * (self.seconds * 10**9 // self.steps)
        warped = began[:, None] + np.cumsum(np.diff(times, prepend=0) * pace, 1).astype(np.int64)
        numbers = steps[:, None] * self.spans_per_step

        copies = np.tile(self._template, (len(steps), 1))
        high = np.int64(0x1357_9BDF_0246_8ACE + rank)
        ids = np.broadcast_arrays(high, numbers + 1, numbers + self._ids, numbers + self._parents)
        fixed = [
            *(part.byteswap() for part in ids),
            *(warped[:, np.searchsorted(times, at)] for at in (self._starts, self._ends)),
        ]
        for places, values in zip(self._fixed, fixed, strict=True):
            octets = np.ascontiguousarray(values[:, places >= 0]).view(np.uint8)
            copies[:, (places[places >= 0, None] + np.arange(8)).ravel()] = octets
        varints = np.broadcast_arrays(steps[:, None], numbers + self._calls)
        for places, values in zip(self._varints, varints, strict=True):
            for octet in range(6):  # padded to the stand-in's length, as protobuf allows
                seven = values[:, places >= 0] >> 7 * octet & 0x7F
                copies[:, places[places >= 0] + octet] = seven | (0x80 if octet < 5 else 0)
        return copies

    def batches(self, rank: int, second: int) -> Iterator[bytes]:
        """Ask for each of a rank's seconds once, in order."""
        first, last = (-(-self.steps * at // self.seconds) for at in (second, second + 1))
        held, events = bytearray(), 0
        for copy in self._spans(rank, np.arange(first, last)):
            for count, (start, end) in zip(self._counts, self._cuts, strict=True):
                if len(held) + end - start > _BATCH_BYTES:
                    yield self.batch(rank, second, "running", held, events)
                    held, events = bytearray(), 0
                held += copy[start:end].data
                events += count
        state = "stopped" if second == self.seconds - 1 else "running"
        yield self.batch(rank, second, state, held, events)

    def batch(self, rank: int, second: int, state: str, spans: bytearray, events: int) -> bytes:
        ours = {"kind": "heartbeat", "sequence": self._sequences[rank], "state": state}
        ours["events_before"] = self._events[rank]
        self._sequences[rank] += 1
        self._events[rank] += events
        batch = ResourceSpans()
        labels = {"service.name": SERVICE, "service.version": self._version, "host.name": "node1"}
        process = {"gputrail.process": f"{self._version}-{rank}", "gputrail.rank": rank}
        process["gputrail.run"] = self._version
        batch.resource.attributes.extend(key_values(labels | process | {"gputrail.format": 3}))
        at = START_NS + (second + 1) * 10**9
        batch.scope_spans.add().spans.add(
            name="heartbeat",
            start_time_unix_nano=at,
            end_time_unix_nano=at,
            attributes=key_values({f"gputrail.{key}": value for key, value in ours.items()}),
        )
        return _field(1, batch.SerializeToString() + spans)

    def seconds_to_commit(self) -> range:
        return range(self._second, min(self._second + self.seconds_per_commit, self.seconds))

    def read(self, seconds: float) -> Iterator[Message]:
        for second in self.seconds_to_commit():
            for rank in range(self.ranks):
                yield from (Message("simulated", batch) for batch in self.batches(rank, second))

    def advances(self) -> Mapping[str, Advance]:
        return {}

    def acknowledge(self) -> None:
        self._second += self.seconds_per_commit

    def rewind(self) -> None:
        pass

    def caught_up(self) -> bool:
        return self._second >= self.seconds


def write_spool(spool: Path, job: Job) -> int:
    """Returns its size."""
    size = 0
    for second in range(job.seconds):
        for rank in range(job.ranks):
            (folder := spool / f"{rank:032x}").mkdir(parents=True, exist_ok=True)
            for part, batch in enumerate(job.batches(rank, second)):
                size += (folder / f"{second:09}{part:03}.otlp").write_bytes(batch)
    os.sync()  # so that writing it out is not charged to what follows
    return size


def fill(
    store: Path,
    spans: int,
    seconds: int,
    version: str = "v42",
    model: Callable[[], list[Event]] = small_step,
) -> int:
    """Store at least this many spans, spread evenly over the time. Returns how many."""
    worker = Worker(DeltaStore.open_or_create(store), Job(version, spans, seconds, RANKS, model), 5)
    worker.catch_up(threading.Event())
    return worker.ingested.events
