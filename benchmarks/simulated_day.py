"""A simulated job that runs for hours, as batches for the worker.

It has the steps of simulated_job.py, each with its step record. Only its last minutes are raw
spans. The time before them comes as the summaries that a recorder sends of what it folds.
"""

import struct
from collections.abc import Callable, Iterator

import numpy as np
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans

from benchmarks.simulated_job import START_NS, Job, varint
from benchmarks.simulated_ranks import step_records
from benchmarks.simulated_steps import Event, small_step
from gputrail.pipeline.source import Message
from gputrail.schemas import native
from gputrail.schemas.store.rows import BUCKETS_PER_DOUBLING, WINDOW_NS
from tests.support import otlp

RAW_SECONDS = 120
_WINDOW_SECONDS = WINDOW_NS // 10**9
_KINDS_OF_WINDOW = 61  # each window's summaries are one of so many draws
_SECTION_SPANS = 300

# Stand-ins for what differs between two windows of one draw.
_START, _END = (0x7ABC_DEF1_2300_0000 + which for which in range(2))
_FIRST, _LAST, _RUN = (2**41 + 0x5A5A_000000 + which for which in range(3))

_SHARES_ON_HOST = {"data_ns": 0.02, "forward_ns": 0.3, "backward_ns": 0.6, "optimizer_ns": 0.03}


def _padded(number: int) -> bytes:
    return bytes(number >> 7 * at & 0x7F | (0x80 if at < 5 else 0) for at in range(6))


def _summary(durations: np.ndarray) -> bytes:
    """As native/otlp/summary.h describes it."""
    total, longest = int(durations.sum()), int(durations.max())
    known = [len(durations), 0, total, int(durations.min()), longest, total, longest, 0, 0]
    numbers = [*(number + 1 for number in known), 0, _FIRST, _LAST]
    buckets, counts = np.unique(
        np.ceil(np.log2(durations) * BUCKETS_PER_DOUBLING).astype(int) + 1, return_counts=True
    )
    cells = np.stack([np.diff(buckets, prepend=0), counts], axis=1).ravel().tolist()
    rest = [len(buckets), *cells, 1, _RUN, len(durations) - 1]
    return b"".join([*map(varint, numbers), struct.pack("<d", -1), *map(varint, rest)])


class Day(Job):
    seconds_per_commit = 600

    def __init__(
        self,
        seconds: int,
        ranks: int,
        steps_a_second: int,
        model: Callable[[], list[Event]] = small_step,
    ) -> None:
        step = model()
        super().__init__("v1", ranks * len(step) * steps_a_second * seconds, seconds, ranks, model)
        self._steps_a_second = steps_a_second
        self._nodes = [event for event in step if event.kind in native.NODE_KINDS]
        self._windows = [list(self._drawn_window()) for _ in range(_KINDS_OF_WINDOW)]

    def _drawn_window(self) -> Iterator[tuple[int, bytes]]:
        """Sections of summaries, each with the number of its events."""
        steps = self._steps_a_second * _WINDOW_SECONDS
        for at in range(0, len(self._nodes), _SECTION_SPANS):
            section, nodes = ResourceSpans(), self._nodes[at : at + _SECTION_SPANS]
            spans = section.scope_spans.add().spans
            for node in nodes:
                durations = (node.end_ns - node.start_ns) * self._chance.lognormal(0, 0.15, steps)
                keys = {k: v for k, v in node.attributes.items() if k in ("path", "device")}
                spans.append(otlp.span(node.name, _END - _START, _START, kind=node.kind, **keys))
                value = spans[-1].attributes.add(key="gputrail.summary").value
                value.bytes_value = _summary(durations.astype(np.int64) + 1)
            yield len(nodes) * steps, section.SerializeToString()

    def _summaries(self, rank: int, second: int) -> Iterator[bytes]:
        first, start_ns = second * self._steps_a_second, START_NS + second * 10**9
        last = first + _WINDOW_SECONDS * self._steps_a_second - 1
        filled = {
            struct.pack("<q", _START): struct.pack("<q", start_ns),
            struct.pack("<q", _END): struct.pack("<q", start_ns + WINDOW_NS - 1),
            **{varint(k): _padded(v) for k, v in [(_FIRST, first + 1), (_LAST, last + 1)]},
            varint(_RUN): _padded(first),
        }
        for events, section in self._windows[self._chance.integers(len(self._windows))]:
            for mark, value in filled.items():
                section = section.replace(mark, value)
            yield self.batch(rank, second + _WINDOW_SECONDS - 1, "running", section, events)

    def _records(self, rank: int, second: int) -> bytes:
        steps = np.arange(*(s * self._steps_a_second for s in (second, second + _WINDOW_SECONDS)))
        step_ns = 10**9 // self._steps_a_second

        def about(share: float) -> np.ndarray:
            return (share * step_ns * self._chance.normal(1, 0.01, len(steps))).astype(np.int64)

        record = {"start_ns": START_NS + steps * step_ns, "step": steps}
        phases = {name: about(share) for name, share in _SHARES_ON_HOST.items()}
        duration_ns = np.full(len(steps), step_ns)
        compute_ns, idle_ns = about(0.88), about(0.02)
        on_cpu = about(0.9), about(0.001)
        span = step_records(record, phases, duration_ns, compute_ns, idle_ns, *on_cpu)
        section = ResourceSpans()
        section.scope_spans.add().spans.append(span)
        return self.batch(rank, second, "running", section.SerializeToString(), 0)

    def read(self, seconds: float) -> Iterator[Message]:
        for second in self.seconds_to_commit():
            for rank in range(self.ranks):
                batches: list[bytes] = []
                if second % _WINDOW_SECONDS == 0:
                    batches.append(self._records(rank, second))
                if second >= self.seconds - RAW_SECONDS:
                    batches += self.batches(rank, second)
                elif second % _WINDOW_SECONDS == 0:
                    batches += self._summaries(rank, second)
                yield from (Message("simulated", batch) for batch in batches)
