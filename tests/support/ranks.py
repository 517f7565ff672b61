"""Made-up jobs whose ranks wait for each other once a step, as step records. Times are in ms."""

import random
import time

from gputrail.schemas import native
from tests.support import fleet, otlp

MS = 1_000_000
START_NS = time.time_ns() - 3600 * 10**9
WORK = {"data": 1, "forward": 30, "backward": 60, "optimizer": 7, "checkpoint": 0, "other": 2}


def _varint(number):
    groups = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 128 for group in groups[:-1]), groups[-1]])


def step_row(**numbers):
    """A row of native/otlp/step_rows.h."""
    places = sorted(map(native.STEP_COLUMNS.index, numbers))
    values = (2 * round(numbers[native.STEP_COLUMNS[place]]) for place in places)
    return b"".join(map(_varint, [sum(1 << place for place in places), *values]))


def records_span(rows):
    span = otlp.span("gputrail.steps", 0, START_NS, kind="marker")
    span.attributes.add(key="gputrail.steps").value.bytes_value = rows
    return span


def job(
    name,
    extra=lambda rank, step: {},
    ranks=4,
    steps=100,
    waits="backward",
    each=1,
    after_ms=0,
    skew_ms=0,
    host_of=lambda rank: "h0",
    exchange_ms=2,
    first_step=lambda rank: 0,
    sources_off=None,
):
    """Each rank's batch. `extra(rank, step)` adds to the phases of WORK, and can have these too:

    `kernels` adds to a GPU's work, and `run_queue` is time without a CPU. `hidden` hides the wait,
    `graph` is time in whole graphs, and `lost` says that some of the step's GPU work was lost.
    `waits` is the phase in which the ranks wait, or `gpu`. A row stands for `each` steps.
    `call` is the name of a range that the step has, and `call_ms` is its length.
    """
    jitter = random.Random(1).uniform
    ranks = range(ranks) if isinstance(ranks, int) else ranks
    rows, spans = dict.fromkeys(ranks, b""), {rank: [] for rank in ranks}
    now_ns = START_NS + after_ms * MS
    for step in range(0, steps, each):
        changes = {rank: extra(rank, step) for rank in ranks}
        work = {
            rank: {
                part: round((ms + changes[rank].get(part, 0)) * MS * each * jitter(0.99, 1.01))
                for part, ms in (WORK | {"kernels": 0}).items()
            }
            for rank in ranks
        }
        duration_ns = max(sum(own.values()) for own in work.values()) + exchange_ms * MS * each
        for rank, own in work.items():
            number = step + first_step(rank)
            record = {"start_ns": now_ns + rank * skew_ms * MS, "step": number}
            change, wait_ns = changes[rank], duration_ns - sum(own.values())
            kernels_ns = own.pop("kernels")
            times = {f"{part}_ns": ns for part, ns in own.items()}
            times["other_ns" if waits == "gpu" else f"{waits}_ns"] += wait_ns + kernels_ns
            if waits == "gpu":
                idle_ns = own["data"] + own["other"]
                gpu = {"busy_ns": duration_ns - idle_ns, "idle_late_ns": idle_ns, "lead_in_ns": 0}
                gpu |= {"graph_ns": change.get("graph", 0) * MS, "first_ns": record["start_ns"]}
                if change.get("lost"):
                    rows[rank] += step_row(**record, lacks_work=1)
                elif not change.get("hidden"):
                    gpu |= {"comm_ns": wait_ns, "min_exposed_comm_ns": wait_ns}
                rows[rank] += step_row(**record, **gpu, device=0, last_ns=now_ns + duration_ns)
                place = {"kind": "kernel", "path": "forward/mlp", "step": number}
                spans[rank].append(otlp.span("gemm", own["forward"] + kernels_ns, now_ns, **place))
            elif not change.get("hidden"):
                times["rank_wait_ns"] = wait_ns
                if waits != "other":
                    times[f"{waits}_wait_ns"] = wait_ns
            times |= {"run_queue_ns": change.get("run_queue", 0) * MS, "duration_ns": duration_ns}
            rows[rank] += step_row(**record, **times, step_count=each, last_step=number + each - 1)
            if call := change.get("call"):
                call_ns = change.get("call_ms", 1) * MS
                spans[rank].append(otlp.span(call, call_ns, now_ns, kind="range", step=number))
        now_ns += duration_ns
    for rank in ranks:
        recorder = fleet.Recorder(name, host=host_of(rank), rank=rank)
        recorder.resource["gputrail.run"] = name
        if sources_off:
            recorder.resource["gputrail.sources_off"] = sources_off
        began = otlp.span("step", 0, START_NS + after_ms * MS, kind="marker")
        own = [began, *spans[rank], records_span(rows[rank])]
        yield recorder.batch(*own, state="stopped", at_ns=now_ns, uncounted=1)


def slow(*ranks, when=lambda step: True, **more_ms):
    """An `extra` for job(), which adds to these ranks' steps."""
    return lambda rank, step: more_ms if rank in ranks and when(step) else {}
