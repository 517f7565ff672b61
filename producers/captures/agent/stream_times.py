"""Python's part of the `gpu` profiler: stream time for every range. The recorder reads the GPUs."""

from gputrail.producers.captures.agent.profiler import CaptureProfiler
from gputrail.schemas import native


class StreamTimes(CaptureProfiler):
    def start(self) -> str | None:
        if native.is_disabled("cuda_events"):
            return "no stream time: --disable or GPUTRAIL_DISABLE names cuda_events"
        native.time_every_range(True)
        return None

    def stop(self) -> str | None:
        native.time_every_range(False)
        if native.is_disabled("cuda_events") or native.cuda_is_initialised():
            return None
        return "no stream time: the process has not initialised CUDA"
