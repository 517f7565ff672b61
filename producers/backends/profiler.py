"""GpuProfiler, the interface of a profiler back end, and NullProfiler."""

from abc import ABC, abstractmethod
from enum import StrEnum

from gputrail.schemas.models.colors import ProfilerColor
from gputrail.schemas.native import ProfilerRange


class GpuProfilerBackend(StrEnum):
    NSIGHT = "nsight"
    RENDERDOC = "renderdoc"
    PIX = "pix"
    METAL_SYSTEM_TRACE = "metal_system_trace"
    RGP = "rgp"
    CUSTOM = "custom"


class GpuProfiler(ABC):
    """A profiler back end. Any thread may call it; only `backend` has to be overridden.

    The three capture calls may raise ProfilerError, and the others must not.
    """

    @abstractmethod
    def backend(self) -> GpuProfilerBackend:
        """Which tool this is."""

    def is_available(self) -> bool:
        """Whether the tool is present and attached."""
        return False

    def start_capture(self) -> str | None:
        """Open a capture. Returns its id, if the tool has one."""
        return None

    def end_capture(self) -> None:
        """Close the capture."""

    def trigger_capture(self) -> str | None:
        """Capture the next frame, dispatch or step. Returns its id, if the tool has one."""
        return None

    def push_range(self, name: str, color: ProfilerColor = ProfilerColor.CYAN) -> ProfilerRange:
        """Begin a range on this thread's stack."""
        return ProfilerRange(name)

    def pop_range(self) -> None:
        """End the range that this thread pushed last."""

    def mark(self, name: str, color: ProfilerColor = ProfilerColor.CYAN) -> None:
        """Note an instant."""

    def set_thread_name(self, name: str) -> None:
        """Label this thread."""

    def message(self, text: str) -> None:
        """Put a line in the trace."""

    def register_allocation(self, ptr: int, size: int, name: str) -> None:
        """Note device memory that is now in use. `ptr` is any unsigned 64-bit value."""

    def unregister_allocation(self, ptr: int) -> None:
        """Note that it is free again."""


class NullProfiler(GpuProfiler):
    """A back end that does nothing."""

    def backend(self) -> GpuProfilerBackend:
        return GpuProfilerBackend.CUSTOM
