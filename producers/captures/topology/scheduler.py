"""Runs several targets' tasks at once on one thread, within a time budget or until a signal."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager

log = logging.getLogger(__name__)

# A task never blocks. It yields a description of what it is waiting for.
Task = Generator[str, None, None]

POLL_SECONDS = 0.02
_SECONDS_BETWEEN_LOG_LINES = 10


class TaskFailed(Exception):
    """A task could not finish. The message tells the user why."""


class Abandoned(Exception):
    """A second signal came while a file was being read."""


class StopSignals:
    """One signal ends the capture in good order. A second skips all that can be skipped."""

    def __init__(self) -> None:
        self.signals: list[int] = []

    def is_requested(self) -> bool:
        return bool(self.signals)

    def is_urgent(self) -> bool:
        return len(self.signals) > 1

    def check(self, _share_done: float = 0) -> None:
        if self.is_urgent():
            raise Abandoned

    def reason(self) -> str:
        return f"stopped by {signal.Signals(self.signals[0]).name}"

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        """Catch signals if this is the main thread. Ignored ones, as under nohup, stay so."""
        is_main = threading.current_thread() is threading.main_thread()
        before = {
            number: signal.signal(number, lambda number, _: self.signals.append(number))
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
            if is_main and signal.getsignal(number) not in (signal.SIG_IGN, None)
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def run_together(
    tasks: Mapping[str, Task],
    budget: str,
    seconds: float,
    gives_up: Callable[[], bool],
    *,
    fails_fast: bool = False,
) -> dict[str, str]:
    """Run the tasks and return their failures. `budget` names the setting behind `seconds`."""
    began = logged = time.monotonic()
    waiting = dict.fromkeys(tasks, "")
    failures = {}
    while True:
        is_late = time.monotonic() - began > seconds
        for name in list(waiting):
            try:
                waiting[name] = next(tasks[name])
            except StopIteration:
                del waiting[name]
            except (TaskFailed, OSError) as failure:
                del waiting[name]
                failures[name] = str(failure)
        if not waiting or (fails_fast and failures):
            return failures
        if is_late or gives_up():
            why = f" after {seconds:g} s (budgets.{budget})" if is_late else ""
            return failures | {
                name: f"gave up waiting for {what}{why}" for name, what in waiting.items()
            }
        if time.monotonic() - logged > _SECONDS_BETWEEN_LOG_LINES:
            logged = time.monotonic()
            for name, what in waiting.items():
                log.info("%s: waiting for %s (%.0f s so far)", name, what, logged - began)
        time.sleep(POLL_SECONDS)


def pause(seconds: float, waiting_for: str) -> Task:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        yield waiting_for
