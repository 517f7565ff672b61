"""What a process says of the run that it is part of: its launch, and how it ended."""

import os
import sys

from gputrail.schemas import attributes

# The recorder reads it, in any language. native/recorder/labels.cpp has the name too.
LAUNCH_VARIABLE = "GPUTRAIL_LAUNCH"

_AFTER_CTRL_C = -2  # Python ends itself with SIGINT

_founder: int | None = None  # the process whose start() began the launch


def new_launch() -> str:
    return os.urandom(16).hex()


def begin_launch() -> None:
    """Unless this process is part of a launch, begin one that its children inherit."""
    global _founder
    if not os.environ.get(LAUNCH_VARIABLE):
        os.environ[LAUNCH_VARIABLE] = new_launch()
        _founder = os.getpid()


def end_launch() -> None:
    """If this process began its launch, its next start() begins another."""
    global _founder
    if _founder == os.getpid():
        os.environ.pop(LAUNCH_VARIABLE, None)
        _founder = None


def uncaught_exception() -> dict[str, object]:
    """Labels for the exception that is ending the program, if any. Its message may be a secret."""
    error, traceback = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    # A prompt or a test runner keeps the last exception that it caught in the same place.
    was_caught = hasattr(sys, "ps1") or (traceback and traceback.tb_frame.f_back)
    if error is None or was_caught:
        return {}
    labels: dict[str, object] = {attributes.EXCEPTION: type(error).__name__}
    if type(error) is KeyboardInterrupt:
        labels[attributes.EXIT_CODE] = _AFTER_CTRL_C
    return labels
