"""What a process says of the run that it is part of: its launch, and how it ended."""

import os
import sys
import time
from contextlib import suppress

from gputrail.producers.frameworks.import_hook import when_imported
from gputrail.schemas.store import attributes

# The recorder reads it, in any language. native/recorder/session/labels.cpp has the name too.
LAUNCH_VARIABLE = "GPUTRAIL_LAUNCH"

_AFTER_CTRL_C = -2  # Python ends itself with SIGINT

_launcher_pid: int | None = None  # the process whose start() began the launch

_started_ns = time.time_ns()
_main_ended_ns: int | None = None


def new_launch() -> str:
    return os.urandom(16).hex()


def begin_launch() -> None:
    """Unless this process is part of a launch, begin one that its children inherit."""
    global _launcher_pid
    if not os.environ.get(LAUNCH_VARIABLE):
        os.environ[LAUNCH_VARIABLE] = new_launch()
        _launcher_pid = os.getpid()


def end_launch() -> None:
    """If this process began its launch, its next start() begins another."""
    global _launcher_pid
    if _launcher_pid == os.getpid():
        os.environ.pop(LAUNCH_VARIABLE, None)
        _launcher_pid = None


def uncaught_exception() -> dict[str, object]:
    """Return labels for the exception that is ending the program. Its message may be a secret."""
    error, traceback = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    # A prompt or a test runner keeps the last exception that it caught in the same place.
    was_caught = hasattr(sys, "ps1") or (traceback and traceback.tb_frame.f_back)
    if error is None or was_caught:
        return {}
    labels: dict[str, object] = {
        attributes.EXCEPTION: type(error).__name__,
        attributes.EXCEPTION_NS: _main_ended_ns or time.time_ns(),
        # A process that recorded nothing gives its first sign of life only now.
        attributes.STARTED_NS: _started_ns,
    }
    if type(error) is KeyboardInterrupt:
        labels[attributes.EXIT_CODE] = _AFTER_CTRL_C
    if exits := _child_exits(error):
        labels[attributes.CHILD_EXITS] = exits
    return labels


def _child_exits(error: BaseException) -> str:
    """How the ranks of torchrun or of torch.multiprocessing.spawn() ended. Only their parent sees
    the signal that tells the rank that was killed from those that it then ended itself."""
    kind, exits = type(error), []
    if kind.__module__.startswith("torch."):
        fields = vars(error)
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            if kind.__name__ == "ChildFailedError":
                exits = [f"{each.pid:d}={each.exitcode:d}" for each in fields["failures"].values()]
            elif kind.__name__ == "ProcessExitedException":
                # Older releases call it `pid`.
                pid = getattr(error, "error_pid", None) or getattr(error, "pid", None)
                exits = [f"{pid:d}={getattr(error, 'exit_code', None):d}"]
    return ",".join(exits)


def _note_that_main_ended() -> None:
    global _main_ended_ns
    _main_ended_ns = time.time_ns()


def _watch_main(threading: object) -> None:
    """Note the time before Python waits for threads and runs exit handlers, in which a failed
    rank's peers may fail too. Libraries would act differently if we replaced sys.excepthook."""
    with suppress(AttributeError, RuntimeError):
        threading._register_atexit(_note_that_main_ended)  # type: ignore[attr-defined]


when_imported("threading", _watch_main)
