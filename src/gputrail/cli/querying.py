"""The store, as a command that only prints an answer opens it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from gputrail.cli.signals import ended_by_ctrl_c
from gputrail.schemas.config.settings import Settings

if TYPE_CHECKING:
    from gputrail.sinks.query.store import Store


@contextmanager
def querying(settings: Settings, run: str | None = None) -> Iterator["Store"]:
    """DuckDB cannot be interrupted in every query, and once the spool is in nothing is written."""
    from gputrail.app.query import open_for_command
    from gputrail.sinks.query.errors import query_errors
    from gputrail.sinks.reports.runs import only_run

    with (
        open_for_command(settings) as store,
        query_errors(),
        ended_by_ctrl_c(),
        only_run(store, run),
    ):
        yield store
