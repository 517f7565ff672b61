"""Sends the calls of gputrail's module functions to the recorder and to each added profiler."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partialmethod

from gputrail.producers.backends.native_profiler import NativeProfiler
from gputrail.producers.backends.profiler import GpuProfiler
from gputrail.producers.warning import warn_once
from gputrail.schemas import native
from gputrail.schemas.errors import (
    BackendError,
    NoCaptureInProgress,
    NotAttached,
    ProfilerError,
)
from gputrail.schemas.models.colors import ProfilerColor


class _ReentryGuard(threading.local):
    busy = False


_reentry = _ReentryGuard()


class _Fanout:
    """Calls a fixed set of profilers. A range ends in the same set in which it began."""

    def __init__(self, profilers: tuple[GpuProfiler, ...]) -> None:
        self._profilers = profilers

    def _each(self, method: str, *args: object) -> None:
        if _reentry.busy:  # a profiler's own use of gputrail is not passed back to it
            return
        _reentry.busy = True
        try:
            for profiler in self._profilers:
                try:
                    getattr(profiler, method)(*args)
                except Exception as error:
                    name = type(profiler).__qualname__
                    warn_once(name, f"{name}.{method}() raised {error!r}; the program runs on.")
        finally:
            _reentry.busy = False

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
_detected: tuple[GpuProfiler, ...] = ()
_listening: tuple[GpuProfiler, ...] = ()  # those two, less any that would repeat another
_capturing: list[GpuProfiler] = []  # the detected ones in which start_capture() opened a capture
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release)
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_capturing.clear)


def _among(profiler: GpuProfiler, profilers: tuple[GpuProfiler, ...]) -> bool:
    return any(profiler is other for other in profilers)


def _tool(profiler: GpuProfiler) -> object:
    try:
        return profiler.backend()
    except Exception:
        return None


def _set(added: tuple[GpuProfiler, ...], detected: tuple[GpuProfiler, ...]) -> None:
    global _added, _detected, _listening
    listening: list[GpuProfiler] = []
    for profiler in added:
        shares_state = vars(type(profiler)).get("_one_per_process", False)
        if not (shares_state and type(profiler) in map(type, listening)):
            listening.append(profiler)
    listening += [found for found in detected if found.backend() not in map(_tool, added)]
    _added, _detected, _listening = added, detected, tuple(listening)
    native.set_backends(_Fanout(_listening) if _listening else None)


def add_profiler(profiler: GpuProfiler) -> None:
    """Send what the module functions record to this profiler too, with or without start().

    It takes the place of a detected profiler that has the same backend().
    """
    if not isinstance(profiler, GpuProfiler):
        raise TypeError(f"add_profiler() takes a GpuProfiler, not {profiler!r}")
    with _lock:
        # The recorder is always a listener: adding it would count each event twice.
        if not isinstance(profiler, NativeProfiler) and not _among(profiler, _added):
            _set((*_added, profiler), _detected)


def remove_profiler(profiler: GpuProfiler) -> None:
    """Undo add_profiler(). It still gets the pop of each range whose push it got."""
    with _lock:
        _set(
            tuple(added for added in _added if added is not profiler),
            tuple(found for found in _detected if found is not profiler),
        )


def set_detected(profilers: tuple[GpuProfiler, ...]) -> None:
    """Replace the profilers that were detected. Their capture calls warn and never raise."""
    _end_detected_captures()
    with _lock:
        _set(_added, profilers)


def active_profilers() -> tuple[GpuProfiler, ...]:
    """Return the recorder, if it is on, and the profilers that were added or detected."""
    return (_recorder, *_listening) if _recorder.is_available() else _listening


def _asked_for_and_detected() -> tuple[list[GpuProfiler], list[GpuProfiler]]:
    with _lock:
        active = active_profilers()
        asked_for = [each for each in active if each is _recorder or _among(each, _added)]
        return asked_for, list(active[len(asked_for) :])


def _attached() -> tuple[list[GpuProfiler], list[GpuProfiler]]:
    asked_for, detected = _asked_for_and_detected()
    if not asked_for:
        raise NotAttached("no profiler is active; call gputrail.start() or add_profiler() first")
    return asked_for, detected


def _capture_call(call: Callable[[], str | None]) -> str | None:
    try:
        return call()
    except ProfilerError:
        raise
    except Exception as error:
        raise BackendError(f"a profiler failed: {error!r}") from error


def _try_detected(profiler: GpuProfiler, method: str) -> Exception | None:
    try:
        getattr(profiler, method)()
    except Exception as error:
        tool = profiler.backend()
        warn_once(
            f"{tool} {type(error).__name__}",
            f"{method}() goes on without {tool}, which is attached: {error}.",
        )
        return error
    return None


def _end_detected_captures() -> None:
    with _lock:
        capturing = _capturing.copy()
        _capturing.clear()
    for profiler in capturing:
        if isinstance(_try_detected(profiler, "end_capture"), NotAttached):
            _capturing.append(profiler)  # still open: only this thread could not end it


def start_capture() -> str | None:
    """Open a capture in each active profiler, or in none if one refuses. Returns the first's id.

    A detected profiler that refuses is only left out.
    """
    asked_for, detected = _attached()
    started: list[tuple[GpuProfiler, str | None]] = []
    try:
        for profiler in asked_for:
            started.append((profiler, _capture_call(profiler.start_capture)))
    except ProfilerError:
        for profiler, _ in started:
            with suppress(Exception):
                profiler.end_capture()
        raise
    for found in detected:
        if _try_detected(found, "start_capture") is None:
            _capturing.append(found)
    return started[0][1]


def end_capture() -> None:
    """Close the capture in each active profiler, and then raise the first error, if any."""
    _end_detected_captures()
    asked_for, _ = _asked_for_and_detected()
    if not asked_for:
        raise NoCaptureInProgress("no capture is open; call start_capture() first")
    errors = []
    # The recorder last, so that what a tool records as it closes is still in the capture.
    for profiler in reversed(asked_for):
        try:
            _capture_call(profiler.end_capture)
        except ProfilerError as error:
            errors.append(error)
    if errors:
        raise errors[-1]


def trigger_capture() -> str | None:
    """Have each active profiler capture what comes next. Returns the first's id."""
    asked_for, detected = _attached()
    captures = [_capture_call(profiler.trigger_capture) for profiler in asked_for]
    for found in detected:
        _try_detected(found, "trigger_capture")
    return captures[0]
