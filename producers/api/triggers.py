"""Rules by which a slow range triggers a capture. The drain thread applies them."""

import math

from gputrail.schemas import native


def trigger_when_slow(
    name: str, times_usual: float | None = 3.0, *, seconds: float | None = None
) -> None:
    """Trigger a capture when a range called `name` is over each limit that is given.

    Its usual time is the median of its last 64 executions. This replaces any rule for `name`, and
    with no limit removes it. Forked children inherit it.
    """
    if times_usual is not None and not 1 < times_usual < math.inf:
        raise ValueError(f"times_usual must be over 1, as in 3; it is {times_usual!r}")
    if seconds is not None and not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be over 0, as in 0.25; it is {seconds!r}")
    if not native.set_slow_rule(name, times_usual or 0, seconds or 0):
        raise ValueError("a process can have rules for at most 32 names")
