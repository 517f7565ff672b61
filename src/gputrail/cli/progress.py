"""Shows how far a long job is: as a bar on a terminal, and elsewhere as a line now and then."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Yield a function that takes a description of the work, and the share of it that is done."""
    if not sys.stderr.isatty():
        due = time.monotonic() + _SECONDS_BETWEEN_LINES

        def log_line(doing: str, share: float) -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + _SECONDS_BETWEEN_LINES
                log.info("%s: %.0f%%", doing, 100 * share)

        yield log_line
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        # Rich's stand-in for stderr prints each line above the bar.
        handlers = [
            h
            for h in logging.getLogger("gputrail").handlers
            if isinstance(h, logging.StreamHandler)
        ]
        streams = [handler.setStream(sys.stderr) for handler in handlers]
        task = bar.add_task("", total=1)
        try:
            yield lambda doing, share: bar.update(task, description=doing, completed=share)
        finally:
            for handler, stream in zip(handlers, streams, strict=True):
                handler.setStream(stream or sys.__stderr__)
