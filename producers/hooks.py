"""The Python functions that the native module calls back."""

import sys
from _thread import get_ident

from gputrail import _native
from gputrail.schemas.colors import ProfilerColor


def _thread_name() -> str | None:
    if "threading" not in sys.modules:
        return "MainThread"
    # Not current_thread(), which registers a thread that Python did not start, for good.
    thread = getattr(sys.modules["threading"], "_active", {}).get(get_ident())
    return thread.name if thread else None


def _decorate(template: _native.Range, function: object) -> object:
    from gputrail.producers.decorator import decorate  # it imports inspect, which is slow

    return decorate(template, function)


def install() -> None:
    _native.set_hooks(ProfilerColor.parse, _thread_name, _decorate)
