"""NvtxProfiler: NVTX calls for Nsight Systems, and captures through the CUDA profiler."""

import os
from _thread import RLock, _local, get_ident

from gputrail.producers.backends.profiler import GpuProfiler, GpuProfilerBackend
from gputrail.producers.warning import warn_once
from gputrail.schemas import native
from gputrail.schemas.errors import (
    BackendError,
    CaptureInProgress,
    NoCaptureInProgress,
    NotAttached,
    NotAvailable,
    ProfilerError,
)
from gputrail.schemas.models.colors import ProfilerColor
from gputrail.schemas.native import ProfilerRange

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ctypes import CDLL

_NOT_INITIALIZED, _INVALID_CONTEXT = 3, 201  # values of CUresult


def _loaded_cuda() -> "CDLL":
    import ctypes

    try:
        return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        raise NotAvailable(
            "the CUDA driver is not loaded in this process, and gputrail never loads it; "
            "capture after the program's first use of the GPU"
        ) from None


def _call(cuda: "CDLL", name: str) -> None:
    if (function := getattr(cuda, name, None)) is None:
        raise NotAvailable(f"the loaded libcuda.so.1 has no {name}; check the NVIDIA driver")
    status = function()
    if status in (_NOT_INITIALIZED, _INVALID_CONTEXT):
        raise NotAttached(
            f"{name} found no CUDA context on this thread; start and end a capture on a thread "
            "that has used the GPU"
        )
    if status != 0:
        raise BackendError(f"{name} failed with CUDA error {status}; see the profiler's own log")


class _CudaCapture:
    """The process's one capture: opened by a call, or by a range once a trigger has armed it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = RLock()  # a signal handler may ask for a capture
        self._open_in: CDLL | None = None
        self.armed_in: CDLL | None = None
        self.range_thread: int | None = None

    def _refuse_if_open(self) -> None:
        if self.range_thread is not None:
            raise CaptureInProgress("a triggered capture is running; try again after its range")
        if self._open_in is not None:
            raise CaptureInProgress("a CUDA capture is already open; call end_capture() first")

    def _start(self, cuda: "CDLL") -> None:
        _call(cuda, "cuProfilerStart")
        self._open_in, self.armed_in = cuda, None

    def start(self) -> None:
        with self._lock:
            self._refuse_if_open()
            self._start(_loaded_cuda())

    def end(self) -> None:
        with self._lock:
            if self._open_in is None or self.range_thread is not None:
                raise NoCaptureInProgress("no CUDA capture is open; call start_capture() first")
            cuda, self._open_in = self._open_in, None
            try:
                _call(cuda, "cuProfilerStop")
            except NotAttached:  # so that the right thread can still end it
                self._open_in = cuda
                raise

    def arm(self) -> None:
        with self._lock:
            self._refuse_if_open()
            self.armed_in = _loaded_cuda()

    def start_with_range(self) -> None:
        with self._lock:
            if self.armed_in is None:
                return
            try:
                self._start(self.armed_in)
                self.range_thread = get_ident()
            except NotAttached:  # a thread that does not use the GPU, such as a loader's
                return
            except ProfilerError as error:
                self.armed_in = None
                warn_once("cuda trigger", f"a triggered capture did not start: {error}.")

    def end_with_range(self) -> None:
        with self._lock:
            self.range_thread = None
            try:
                self.end()
            except ProfilerError as error:
                warn_once("cuda trigger", f"a triggered capture did not end: {error}.")


class _Nesting(_local):
    depth = 0


_nesting = _Nesting()
_capture = _CudaCapture()
os.register_at_fork(after_in_child=_capture.reset)


def _argb(color: ProfilerColor) -> int:
    r, g, b, a = color if isinstance(color, ProfilerColor) else ProfilerColor.CYAN
    return a << 24 | r << 16 | g << 8 | b


class NvtxProfiler(GpuProfiler):
    """Sends ranges, marks, messages and thread names to the NVTX tool that is attached.

    A capture is the CUDA profiler's start and stop, in a driver that the program has loaded.
    Instances share their state, as a process has one NVTX tool.
    """

    _one_per_process = True

    def backend(self) -> GpuProfilerBackend:
        return GpuProfilerBackend.NSIGHT

    def is_available(self) -> bool:
        return native.other_nvtx_tool() is not None

    def start_capture(self) -> None:
        _capture.start()

    def end_capture(self) -> None:
        _capture.end()

    def trigger_capture(self) -> None:
        """Capture the next root range. A start_capture() before then replaces this."""
        _capture.arm()

    def push_range(self, name: str, color: ProfilerColor = ProfilerColor.CYAN) -> ProfilerRange:
        if _capture.armed_in is not None and _nesting.depth == 0:
            _capture.start_with_range()
        native.nvtx_push(str(name), _argb(color))
        _nesting.depth += 1
        return ProfilerRange(name)

    def pop_range(self) -> None:
        if _nesting.depth == 0:  # or it would end a range of the program's own
            return
        _nesting.depth -= 1
        native.nvtx_pop()
        if _capture.range_thread == get_ident() and _nesting.depth == 0:
            _capture.end_with_range()

    def mark(self, name: str, color: ProfilerColor = ProfilerColor.CYAN) -> None:
        native.nvtx_mark(str(name), _argb(color))

    def set_thread_name(self, name: str) -> None:
        native.nvtx_name_thread(str(name))

    def message(self, text: str) -> None:
        self.mark(text)
