"""Two made-up runs of two ranks, which have one service, no version, and overlap in time."""

from tests.support.fleet import Recorder, event

FAST, SLOW = "9d04e6c1b7a3", "3f9c1a7be204"

_MS = 10**6
_START_NS = 1_700_000_000 * 10**9


def _rank(run, rank):
    recorder = Recorder(host=run, rank=rank)
    del recorder.resource["service.version"]
    recorder.resource["gputrail.run"] = run
    is_slow = run == SLOW
    began_ns = _START_NS + (3 * _MS if is_slow else 0)
    compiled = {"jit.compiler": "numba", "jit.function": "solve", "jit.is_function": True}
    spans = [
        event("alloc", "weights", 0, began_ns, bytes=64, address=64, in_use_bytes=64, device=0),
        event("compile", "numba: solve", _MS, began_ns, compiled),
    ]
    for step in range(20):
        at_ns, work_ns = began_ns + step * 10 * _MS, 8 * _MS if is_slow and rank else _MS
        kernel_ns = 3000 if is_slow else 1000
        spans += [
            event("range", "forward", work_ns, at_ns, step=step),
            event("kernel", "gemm", kernel_ns, at_ns, step=step, device=0, path="forward"),
            event("range", "all_reduce", 9 * _MS - work_ns, at_ns + work_ns, step=step),
        ]
    lost = {"ring_full": 5} if is_slow else {}
    return recorder.batch(*spans, state="stopped", at_ns=began_ns + 200 * _MS, **lost)


def two_runs():
    """In the slow one the kernel takes three times as long, rank 1 is late, and events are lost."""
    return [_rank(run, rank) for run in (FAST, SLOW) for rank in range(2)]
