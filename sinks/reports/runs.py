"""The `runs` report, and the run that a user means."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from gputrail.schemas.errors import QueryError
from gputrail.schemas.models.reports import Format, Selection
from gputrail.sinks.query import filters
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.columns import Column, show
from gputrail.sinks.reports.render import format_duration, format_time

_MAX_LISTED = 5


def _format_length(duration_ns: int) -> str:
    minutes, seconds = divmod(round(duration_ns / 1e9), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours:,} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else format_duration(duration_ns)


_COLUMNS = [
    Column("run", "run"),
    Column("service", "service"),
    Column("version", "version"),
    Column("started", "started_ns", format_time),
    Column("duration", "duration_ns", _format_length),
    Column("ranks", "ranks", "{:,}".format),
    Column("steps", "steps", "{:,}".format),
    Column("state", "state"),
    Column("exit", "exit_code"),
    Column("exception", "exception"),
]


def print_runs(
    store: Store, selection: Selection, limit: int | None, form: Format, out: TextIO
) -> tuple[int, int]:
    """Print the runs, the latest first. Return how many were shown and how many match."""
    query = f"{matching_runs(selection)} ORDER BY started_ns DESC NULLS LAST, run"
    with store.computed("found_runs", query):
        found = store.sql("FROM found_runs")
        show(found.limit(limit) if limit else found, _COLUMNS, out, form)
        count = len(found)
    return min(count, limit or count), count


def matching_runs(selection: Selection) -> str:
    """A query for the selected runs. One is chosen whole if any process has had the labels."""
    return f"""
        FROM runs
        WHERE run IN (
            SELECT run FROM _run_members
            WHERE process IN (SELECT process FROM _batches WHERE {filters.labelled(selection)})
        )
          AND {filters.may_be_in_time(selection, "started_ns", "started_ns + duration_ns")}
    """


@contextmanager
def only_run(store: Store, typed: str | None) -> Iterator[None]:
    """In this block the store's views have only that run, or all runs if it is None."""
    if typed is None:
        yield
    else:
        with store.narrowed(processes_of(store, find_run(store, typed))):
            yield


def find_run(store: Store, typed: str) -> str:
    """The id of the run that is `typed`, or else of the only one that begins with it."""
    if not typed:
        raise QueryError("--run needs a run's id, or its first characters. See: gputrail runs")
    matching = store.rows(
        f"""SELECT DISTINCT run FROM _run_members
            WHERE starts_with(run, {filters.literal(typed)}) ORDER BY run"""
    )
    found: list[str] = [run for (run,) in matching]
    if not found:
        raise QueryError(f"no run's id begins with {typed!r}. To list them: gputrail runs")
    if len(found) > 1 and typed not in found:
        listed = ", ".join(map(repr, found[:_MAX_LISTED]))
        raise QueryError(
            f"{len(found):,} runs' ids begin with {typed!r}, such as {listed}. Give more of the id."
        )
    return found[0]


def processes_of(store: Store, run: str) -> list[str]:
    """The ids of a run's processes, and of the records that `gputrail run` keeps of the job."""
    rows = store.rows("SELECT process FROM _run_members WHERE run = ?", [run])
    if not rows:
        raise QueryError(f"there is no run {run!r} any more. To list them: gputrail runs")
    return [process for (process,) in rows]
