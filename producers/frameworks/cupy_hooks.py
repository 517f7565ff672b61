"""instrument_cupy(): records what CuPy's memory pools hand out and take back, on every thread."""

import _thread
import ctypes
import gc
import sys
from operator import attrgetter
from typing import Any

from gputrail.producers.warning import warn_once
from gputrail.schemas import native

_attached = False


def _make_hook(memory_hook: Any) -> Any:
    class PoolHook(memory_hook.MemoryHook):  # type: ignore[misc]
        name = "gputrail"
        malloc_postprocess = native.pool_allocated
        # Not afterwards, when another thread may have been given the address already.
        free_preprocess = native.pool_freed

    return PoolHook()


def _find_hook_storage(memory_hook: Any) -> object:
    """CuPy keeps each thread's hooks in `tls` of a threading.local, to which it gives no name."""
    memory_hook.get_memory_hooks()
    for found in [found for found in gc.get_objects() if type(found) is _thread._local]:
        if type(found.__dict__.get("tls")) is memory_hook._ThreadLocal:
            return found
    raise LookupError("its threads' memory hooks were not found")


def _change_class(instance: object, subclass: type) -> None:
    """`instance.__class__ = subclass`, which Python allows only if it made the old class too."""
    base = type(instance)
    pointer = ctypes.c_void_p.from_address(
        id(instance) + object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)
    )
    layout = ("__basicsize__", "__dictoffset__", "__weakrefoffset__")
    if pointer.value != id(base) or any(getattr(base, n) != getattr(subclass, n) for n in layout):
        raise TypeError("this Python lays out its objects in an unknown way")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(subclass))
    pointer.value = id(subclass)


def _hook_every_thread(memory_hook: Any) -> None:
    """A hook can be entered only by its own thread, so each does that when CuPy next looks for one.

    Wrapping Thread.start would miss the threads that are running and those that Python did not
    start, and an array that one of them frees would count as live for ever.
    """
    hook = _make_hook(memory_hook)

    class FirstUse:
        """Runs once on each thread. Later look-ups find its answer, and run no Python."""

        def __get__(self, storage: _thread._local, _: type) -> object:
            own = storage.__dict__
            own["hooked"] = own.setdefault("tls", memory_hook._ThreadLocal())
            memory_hook.get_memory_hooks()[hook.name] = hook
            return own["hooked"]

    class HookStorage(_thread._local):
        __slots__ = ()
        hooked = FirstUse()
        tls = property(attrgetter("hooked"))

    _change_class(_find_hook_storage(memory_hook), HookStorage)


def instrument_cupy() -> bool:
    """Record the allocations of CuPy's memory pools from now on, and return whether that is on.

    Trouble gives a warning, never an exception.
    """
    global _attached
    if native.is_disabled("cupy"):
        native.set_source("cupy", "--disable or GPUTRAIL_DISABLE names it")
        return False
    try:
        if not _attached:
            from cupy.cuda import memory_hook

            _hook_every_thread(memory_hook)
            _attached = True
        native.set_source("cupy", None)
    except Exception as error:
        version = getattr(sys.modules.get("cupy"), "__version__", "")
        reason = f"cannot hook cupy {version}".rstrip() + f": {error!r}"
        native.set_source("cupy", reason)
        warn_once("cupy", f"{reason}. The program runs on.")
    return _attached
