"""RenderDocProfiler: frame captures, each noted in the recorder with the path of its file."""

import ctypes
import os
from _thread import RLock
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_size_t, c_uint32, c_void_p

from gputrail.producers.backends.profiler import GpuProfiler, GpuProfilerBackend
from gputrail.producers.warning import warn_once
from gputrail.schemas import native
from gputrail.schemas.errors import (
    BackendError,
    CaptureInProgress,
    NoCaptureInProgress,
    NotAttached,
    NotAvailable,
)

_API_VERSION = 10102  # 1.1.2, which every RenderDoc since 1.0 serves
_MAX_ATTRIBUTE_BYTES = 512


class _Api:
    """The functions that we use, taken by their index from RenderDoc's table."""

    def __init__(self, address: int) -> None:
        table = (c_size_t * 23).from_address(address)
        self.capture_count = CFUNCTYPE(c_uint32)(table[13])
        self._get_capture = CFUNCTYPE(c_uint32, c_uint32, c_char_p, POINTER(c_uint32), c_void_p)(
            table[14]
        )
        self.trigger = CFUNCTYPE(None)(table[15])
        # These two take a device and a window, where null means whichever there is.
        self.start = CFUNCTYPE(None, c_void_p, c_void_p)(table[19])
        self.end = CFUNCTYPE(c_uint32, c_void_p, c_void_p)(table[21])
        self.is_capturing = CFUNCTYPE(c_uint32)(table[20])
        self.trigger_frames = CFUNCTYPE(None, c_uint32)(table[22])

    def path(self, index: int) -> str:
        size = c_uint32()
        self._get_capture(index, None, byref(size), None)
        text = ctypes.create_string_buffer(size.value + 1)
        self._get_capture(index, text, None, None)
        path = os.fsdecode(text.value)
        try:
            return os.path.abspath(path)
        except OSError:  # the working folder is gone
            return path


class _RenderDoc:
    """The process's one RenderDoc. Each call but `poll` is made with `lock` held."""

    def __init__(self) -> None:
        self.lock = RLock()  # a signal handler may ask for a capture
        self._api: _Api | None = None
        self._refused = False
        self._open = False
        self._triggered = False
        self._noted: int | None = 0  # how many of its captures the recorder has been given

    def after_fork(self) -> None:
        # RenderDoc's own thread may have held its lock, so the child does not call it unasked.
        self.lock, self._open, self._triggered, self._noted = RLock(), False, False, None

    def api(self) -> _Api:
        if self._api is None and not self._refused:
            try:
                library = ctypes.CDLL("librenderdoc.so", mode=os.RTLD_NOLOAD)
            except OSError:
                raise NotAvailable(
                    "RenderDoc is not loaded in this process; launch the program from RenderDoc, "
                    "or with `renderdoccmd capture`"
                ) from None
            table = c_void_p()
            get_api = getattr(library, "RENDERDOC_GetAPI", None)
            if get_api and get_api(_API_VERSION, byref(table)) == 1 and table.value:
                self._api = _Api(table.value)
            self._refused = self._api is None
        if self._api is None:
            raise NotAvailable("this RenderDoc does not offer API 1.1.2; use version 1.0 or later")
        return self._api

    def is_loaded(self) -> bool:
        try:
            self.api()
        except NotAvailable:
            return False
        return True

    def _idle_api(self) -> _Api:
        api = self.api()
        if self._noted is None:
            self._noted = api.capture_count()
        self.note()
        if self._open:
            raise CaptureInProgress("a RenderDoc capture is already open; call end_capture() first")
        return api

    def start(self) -> None:
        api = self._idle_api()
        self._open = True
        try:
            _refuse_during_a_frame(api)
            if self._triggered:  # withdrawn, or it could begin inside this capture
                api.trigger_frames(0)
                self._triggered = False
                _refuse_during_a_frame(api)
        except BaseException:
            self._open = False
            raise
        api.start(None, None)
        if not api.is_capturing():
            self._open = False
            raise NotAttached(
                "RenderDoc sees no Vulkan device or OpenGL context; create one first, and have "
                "RenderDoc loaded before the graphics API is"
            )

    def end(self) -> None:
        api = self.api()
        if not self._open:
            raise NoCaptureInProgress("no RenderDoc capture is open; call start_capture() first")
        self.note()
        before = api.capture_count()
        self._open = False
        if not api.is_capturing():
            raise NoCaptureInProgress("the capture was already ended, through RenderDoc's own API")
        if not api.end(None, None) or api.capture_count() == before:
            raise BackendError(
                "RenderDoc wrote no capture; keep the device or context until end_capture(), and "
                "check that its capture folder can be written"
            )
        self.note(found_later=False)

    def trigger(self) -> None:
        api = self._idle_api()
        _refuse_during_a_frame(api)
        api.trigger()
        self._triggered = True

    def poll(self) -> None:
        """Note new captures. This never waits, as another thread may hold the lock for seconds."""
        if self._api is not None and self.lock.acquire(blocking=False):
            try:
                self.note()
            finally:
                self.lock.release()

    def note(self, found_later: bool = True) -> None:
        if self._api is None or self._noted is None or not native.is_recording():
            return
        while (index := self._noted) < self._api.capture_count():
            self._noted, self._triggered = index + 1, False
            _mark(self._api.path(index), found_later)


def _refuse_during_a_frame(api: _Api) -> None:
    if api.is_capturing():
        raise CaptureInProgress(
            "RenderDoc is in a capture that a trigger, its UI or its own API began; "
            "try again when that has ended"
        )


def _mark(path: str, found_later: bool) -> None:
    attributes: dict[str, object] = {"found_later": found_later}
    if len(os.fsencode(path)) <= _MAX_ATTRIBUTE_BYTES:
        attributes["rdc_path"] = path
    else:  # a path that was cut would name the wrong file
        warn_once("rdc path", f"the path of this capture is too long to record: {path}")
    native.recorder.mark("renderdoc capture", None, **attributes)


_renderdoc = _RenderDoc()
os.register_at_fork(after_in_child=_renderdoc.after_fork)


def note_captures() -> None:
    """Give the recorder each capture that RenderDoc has written and that it does not have yet."""
    with _renderdoc.lock:
        if _renderdoc.is_loaded():
            _renderdoc.note()


class RenderDocProfiler(GpuProfiler):
    """Captures Vulkan and OpenGL through the RenderDoc that is loaded; it never loads one.

    Each capture becomes a marker, `renderdoc capture`, with the attribute `rdc_path`. Instances
    share their state, as a process has one RenderDoc.
    """

    _one_per_process = True

    def __init__(self) -> None:
        self.is_available()  # finds the library, so that ranges look for new captures

    def backend(self) -> GpuProfilerBackend:
        return GpuProfilerBackend.RENDERDOC

    def is_available(self) -> bool:
        with _renderdoc.lock:
            return _renderdoc.is_loaded()

    def start_capture(self) -> None:
        with _renderdoc.lock:
            _renderdoc.start()

    def end_capture(self) -> None:
        with _renderdoc.lock:
            _renderdoc.end()

    def trigger_capture(self) -> None:
        """Capture the next frame that is presented. A start_capture() before then replaces this."""
        with _renderdoc.lock:
            _renderdoc.trigger()

    def pop_range(self) -> None:
        _renderdoc.poll()

    def mark(self, name: str, color: object = None) -> None:
        _renderdoc.poll()
