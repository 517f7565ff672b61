"""Tells the user of trouble without raising into the program, as `warnings` could."""

import sys

_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    if topic in _warned:
        return
    _warned.add(topic)
    try:
        sys.stderr.write(f"gputrail: {message}\n")
    except (AttributeError, OSError, ValueError):  # there is no stderr, or it is closed
        return
