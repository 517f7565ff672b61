"""Python's part of the `gpu` profiler: stream time for every range. The recorder reads the GPUs."""

from gputrail import _native
from gputrail.producers.captures.agent.profiler import CaptureProfiler


class StreamTimes(CaptureProfiler):
    def start(self) -> str | None:
        if _native.is_disabled("cuda_events"):
            return "no stream time: --disable or GPUTRAIL_DISABLE names cuda_events"
        _native.time_every_range(True)
        return None

    def stop(self) -> str | None:
        _native.time_every_range(False)
        if _native.is_disabled("cuda_events") or _native.cuda_is_initialised():
            return None
        return "no stream time: the process has not initialised CUDA"
