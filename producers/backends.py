"""Several profilers at once: gputrail's module functions reach the recorder and each one added."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partialmethod

from gputrail import _native
from gputrail.producers.native_profiler import NativeProfiler
from gputrail.producers.profiler import GpuProfiler
from gputrail.producers.warning import warn_once
from gputrail.schemas.colors import ProfilerColor
from gputrail.schemas.errors import (
    BackendError,
    NoCaptureInProgress,
    NotAttached,
    ProfilerError,
)


class _Calling(threading.local):
    busy = False


_calling = _Calling()


class _Fanout:
    """The added profilers of one moment. A range keeps the one that it began with, for its end."""

    def __init__(self, profilers: tuple[GpuProfiler, ...]) -> None:
        self._profilers = profilers

    def _each(self, method: str, *args: object) -> None:
        if _calling.busy:  # a profiler's own use of gputrail is not passed back to it
            return
        _calling.busy = True
        try:
            for profiler in self._profilers:
                try:
                    getattr(profiler, method)(*args)
                except Exception as error:
                    name = type(profiler).__qualname__
                    warn_once(name, f"{name}.{method}() raised {error!r}; the program runs on.")
        finally:
            _calling.busy = False

    def _each_with_color(self, method: str, name: str, rgba: bytes | None) -> None:
        self._each(method, name, ProfilerColor(*rgba) if rgba else ProfilerColor.CYAN)

    push_range = partialmethod(_each_with_color, "push_range")
    mark = partialmethod(_each_with_color, "mark")
    pop_range = partialmethod(_each, "pop_range")
    message = partialmethod(_each, "message")
    set_thread_name = partialmethod(_each, "set_thread_name")
    register_allocation = partialmethod(_each, "register_allocation")
    unregister_allocation = partialmethod(_each, "unregister_allocation")


_recorder = NativeProfiler()
_added: tuple[GpuProfiler, ...] = ()
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release)
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def _set_added(profilers: tuple[GpuProfiler, ...]) -> None:
    global _added
    _added = profilers
    _native.set_backends(_Fanout(profilers) if profilers else None)


def add_profiler(profiler: GpuProfiler) -> None:
    """Send what the module functions record to this profiler too, with or without start()."""
    if not isinstance(profiler, GpuProfiler):
        raise TypeError(f"add_profiler() takes a GpuProfiler, not {profiler!r}")
    with _lock:
        # The recorder is always a listener: adding it would count each event twice.
        if not isinstance(profiler, NativeProfiler) and not any(profiler is p for p in _added):
            _set_added((*_added, profiler))


def remove_profiler(profiler: GpuProfiler) -> None:
    """Undo add_profiler(). It still gets the pop of each range whose push it got."""
    with _lock:
        _set_added(tuple(added for added in _added if added is not profiler))


def active_profilers() -> tuple[GpuProfiler, ...]:
    """The recorder, if it is on, and the profilers that were added."""
    return (_recorder, *_added) if _recorder.is_available() else _added


def _attached() -> tuple[GpuProfiler, ...]:
    if profilers := active_profilers():
        return profilers
    raise NotAttached("no profiler is active; call gputrail.start() or add_profiler() first")


def _capture_call(call: Callable[[], str | None]) -> str | None:
    try:
        return call()
    except ProfilerError:
        raise
    except Exception as error:
        raise BackendError(f"a profiler failed: {error!r}") from error


def start_capture() -> str | None:
    """Open a capture in each active profiler, or in none if one refuses. Returns the first's id."""
    started: list[tuple[GpuProfiler, str | None]] = []
    try:
        for profiler in _attached():
            started.append((profiler, _capture_call(profiler.start_capture)))
    except ProfilerError:
        for profiler, _ in started:
            with suppress(Exception):
                profiler.end_capture()
        raise
    return started[0][1]


def end_capture() -> None:
    """Close the capture in each active profiler, and then raise the first error, if any."""
    if not (profilers := active_profilers()):
        raise NoCaptureInProgress("no capture is open; call start_capture() first")
    errors = []
    for profiler in profilers:
        try:
            _capture_call(profiler.end_capture)
        except ProfilerError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def trigger_capture() -> str | None:
    """Have each active profiler capture what comes next. Returns the first's id."""
    captures = [_capture_call(profiler.trigger_capture) for profiler in _attached()]
    return captures[0]
