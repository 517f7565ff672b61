"""NativeProfiler: gputrail's own recorder, as a GpuProfiler."""

from gputrail.producers.backends.profiler import GpuProfiler, GpuProfilerBackend
from gputrail.producers.captures.ids import new_capture_id
from gputrail.schemas import native
from gputrail.schemas.errors import (
    BackendError,
    CaptureInProgress,
    NoCaptureInProgress,
    NotAttached,
)
from gputrail.schemas.models.colors import ProfilerColor
from gputrail.schemas.native import ProfilerRange, recorder

# The open capture's id is kept under the process's id, so that neither stop() nor fork() leaves one
# open. One dict operation decides each race, with no lock for a fork to leave held.
_captures: dict[str, str] = {}


def _attached_process() -> str:
    process = native.current_process()
    if process is None:
        raise NotAttached("gputrail is not recording; call gputrail.start() first")
    return process


def _rings_full() -> BackendError:
    return BackendError("the recorder's rings are full; try again after gputrail.flush()")


class NativeProfiler(GpuProfiler):
    """A view of the process's one recorder, which gputrail.start() switches on.

    The events of a capture carry its id in `spans.capture_id`.
    """

    def backend(self) -> GpuProfilerBackend:
        return GpuProfilerBackend.CUSTOM

    def is_available(self) -> bool:
        return native.is_recording()

    def start_capture(self) -> str:
        process, capture = _attached_process(), new_capture_id()
        if _captures.setdefault(process, capture) != capture:
            raise CaptureInProgress("a capture is already open; call end_capture() first")
        if not recorder.set_capture(int(capture, 16)):
            _captures.pop(process, None)
            raise _rings_full()
        return capture

    def end_capture(self) -> None:
        process = native.current_process() or ""
        capture = _captures.pop(process, None)
        if capture is None:
            raise NoCaptureInProgress("no capture is open; call start_capture() first")
        if not recorder.set_capture(0):
            _captures[process] = capture
            raise _rings_full()

    def trigger_capture(self) -> str:
        """Capture the next step or, in a process that has counted none, the next root range."""
        if _attached_process() in _captures:
            raise CaptureInProgress("a capture is already open; call end_capture() first")
        capture = new_capture_id()
        if not recorder.trigger_capture(int(capture, 16)):
            raise _rings_full()
        return capture

    def push_range(self, name: str, color: ProfilerColor = ProfilerColor.CYAN) -> ProfilerRange:
        return recorder.push_range(name, color)

    def pop_range(self) -> None:
        recorder.pop_range()

    def mark(self, name: str, color: ProfilerColor = ProfilerColor.CYAN) -> None:
        recorder.mark(name, color)

    def set_thread_name(self, name: str) -> None:
        recorder.set_thread_name(name)

    def message(self, text: str) -> None:
        recorder.message(text)

    def register_allocation(self, ptr: int, size: int, name: str) -> None:
        recorder.register_allocation(ptr, size, name)

    def unregister_allocation(self, ptr: int) -> None:
        recorder.unregister_allocation(ptr)
