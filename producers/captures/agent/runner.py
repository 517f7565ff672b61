"""Runs a capture's profilers inside the recorded process, on a thread that the recorder starts."""

from collections.abc import Callable

from gputrail.producers.captures.agent.operators import Operators
from gputrail.producers.captures.agent.profiler import CaptureProfiler
from gputrail.producers.captures.agent.stacks import Stacks
from gputrail.producers.captures.agent.stream_times import StreamTimes

PROFILERS: dict[str, type[CaptureProfiler]] = {
    "sample": Stacks,
    "extended": Operators,
    "gpu": StreamTimes,
}
_POLL_SECONDS = 0.25


def run(
    capture_id: str,
    profilers: tuple[str, ...],
    is_over: Callable[[float], bool],
    report: Callable[[str, str], None],
) -> None:
    """Run those of `profilers` that need Python, until `is_over(timeout_s)`.

    `report(profiler, why)` is told what could not be collected.
    """

    def attempt(name: str, action: Callable[[], str | None]) -> bool:
        try:
            why = action()
        except Exception as error:
            why = f"it failed: {error!r}"
        if why is not None:
            report(name, why)
        return why is None

    running = {name: kind(capture_id) for name, kind in PROFILERS.items() if name in profilers}

    def advance(method: str) -> None:
        for name, profiler in list(running.items()):
            if not attempt(name, getattr(profiler, method)):
                attempt(name, running.pop(name).stop)

    if is_over(0):
        for name in running:
            report(name, "the time was up before it could start; a thread may have held the GIL")
        return
    try:
        advance("start")
        while running and not is_over(_POLL_SECONDS):
            advance("poll")
    finally:
        # The sampler may wait for room in the rings, so it comes last.
        for name, profiler in reversed(running.items()):
            attempt(name, profiler.stop)
    while not is_over(60):
        pass
