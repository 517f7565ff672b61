"""The Python functions that the native module calls back."""

import sys
from _thread import get_ident

from gputrail.producers.api.cuda_streams import find_stream
from gputrail.schemas import native
from gputrail.schemas.models.colors import ProfilerColor


def _describe_thread() -> tuple[str | None, object]:
    """Return this thread's name and, from Python 3.14 on, the context that Thread runs it in."""
    if "threading" not in sys.modules:
        return "MainThread", None
    # Not current_thread(), which registers a thread that Python did not start, for good.
    thread = getattr(sys.modules["threading"], "_active", {}).get(get_ident())
    if type(thread).__name__ == "_DummyThread":  # the system's name for it says more
        return None, None
    return getattr(thread, "name", None), getattr(thread, "_context", None)


def _decorate(template: native.Range, function: object) -> object:
    from gputrail.producers.api.decorator import decorate  # it imports inspect, which is slow

    return decorate(template, function)


def install() -> None:
    named = {name: color for name, color in vars(ProfilerColor).items() if name.isupper()}
    native.set_hooks(named, _describe_thread, _decorate, find_stream)
