"""What the commands that print an answer share: opening the store, and printing notes."""

import gc
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from gputrail.cli.signals import ended_by_ctrl_c
from gputrail.schemas.config.settings import Settings

if TYPE_CHECKING:
    from gputrail.sinks.query.store import Store

log = logging.getLogger(__name__)

# Loading libraries and fetching rows make many objects, and few of them are garbage.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


@contextmanager
def querying(settings: Settings, run: str | None = None) -> Iterator["Store"]:
    """Open the store. Ctrl-C then kills us, as not every query can be interrupted."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or NumPy would start a spinning thread for each core
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    from gputrail.app.query import open_for_command
    from gputrail.sinks.query.errors import query_errors
    from gputrail.sinks.reports.runs import only_run

    with open_for_command(settings) as store, query_errors(), ended_by_ctrl_c():
        store.freeze()
        with only_run(store, run):
            yield store


def warn(notes: Iterable[str]) -> None:
    """Print notes on stderr, after the results."""
    sys.stdout.flush()
    for note in notes:
        log.warning("%s", note)
