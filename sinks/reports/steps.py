"""The `steps` report: how long each step took, and in what."""

from dataclasses import replace
from typing import TextIO

import duckdb

from gputrail.schemas.models.reports import Format, Selection
from gputrail.sinks.query import filters
from gputrail.sinks.query.connection import scratch
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.caveats import EFFECT_OF_GRAPHS_ON_BUSY_TIME, graph_note
from gputrail.sinks.reports.columns import Column, process_columns, show
from gputrail.sinks.reports.no_match import what_there_is
from gputrail.sinks.reports.render import format_bytes, format_duration, format_time, render

PHASES = "data", "forward", "backward", "optimizer", "checkpoint", "evaluation", "gc", "compile"
_IN_ORDER = "service, version, run, rank, host, process, start_ns, step"

# The table has those of these columns that are over 0 in any of its rows.
_FIGURES = [
    *(Column(phase, f"{phase}_ns", format_duration) for phase in (*PHASES, "other")),
    Column("rank wait", "rank_wait_ns", format_duration),
    Column("GPU busy", "gpu_busy_ns", format_duration),
    Column("GPU idle", "gpu_idle_ns", format_duration),
    Column("exposed comm", "gpu_exposed_comm_ns", format_duration),
    Column("CPU", "cpu_ns", format_duration),
    Column("run queue", "run_queue_ns", format_duration),
    Column("throttled", "throttled_ns", format_duration),
    Column("resident", "rss_bytes", format_bytes),
]


def print_steps(
    store: Store, selection: Selection, slowest: bool, limit: int | None, form: Format, out: TextIO
) -> list[str]:
    """Print the latest or the slowest `limit` rows, or all, and return notes."""
    chosen = "max_duration_ns DESC NULLS LAST, duration_ns DESC" if slowest else "start_ns DESC"
    cut_ns = None
    if limit and not slowest:
        cut_ns = start_of_latest(store, selection, limit + 1, "step_count > 0")
    latest = replace(selection, since_ns=cut_ns or selection.since_ns)
    query = f"FROM {filters.view_where('steps', latest)}"
    if limit:
        # A launcher's or a loader's windows must not crowd out the job's steps.
        query = f"{query} ORDER BY step IS NULL, {chosen}, process LIMIT {limit + 1:d}"
    found = store.sql(query).to_arrow_table()
    rows = scratch().from_arrow(found[:limit])
    if form is Format.TABLE and len(rows.filter("step IS NOT NULL")):
        has_more = limit is not None and found["step"].null_count == 0 and len(found) > limit
        rows = rows.filter("step IS NOT NULL")
    else:
        has_more = limit is not None and len(found) > limit
    rows = rows.order(chosen if slowest else _IN_ORDER)

    if form is Format.TABLE:
        show(rows, _columns(rows), out)
    else:
        render(rows, form, out)
    if len(found) == 0:
        return [f"no step has ended in this selection. {what_there_is(store, selection)}"]
    notes = _notes(rows)
    if has_more:
        which = "slowest" if slowest else "latest"
        notes.append(f"the {which} {limit:,} rows are shown. Raise --limit for more.")
    return notes


def start_of_latest(
    store: Store, selection: Selection, count: int, condition: str = "duration_ns IS NOT NULL"
) -> int | None:
    """When the latest `count` of the selected step records begin, or None if there are fewer."""
    chosen = f"{condition} AND {filters.labelled(selection)}"
    chosen += f" AND {filters.in_time(selection, 'start_ns')}"
    # They seldom begin before twice as many steps, so earlier records are read only if they do.
    [(guess_ns,)] = store.rows(
        f"""SELECT max(start_ns) FROM (
                SELECT start_ns FROM _step_minutes WHERE {chosen}
                QUALIFY sum(step_count) OVER (ORDER BY start_ns DESC) >= {2 * count:d})"""
    )
    for later in [*([f"start_ns >= {guess_ns}"] if guess_ns else []), "true"]:
        [(start_ns,)] = store.rows(
            f"""SELECT if(count(*) = {count:d}, min(start_ns), NULL) FROM (
                    SELECT start_ns FROM _steps WHERE {chosen} AND {later}
                    ORDER BY start_ns DESC LIMIT {count:d})"""
        )
        if start_ns is not None:
            return int(start_ns)
    return None


def _any(rows: duckdb.DuckDBPyRelation, condition: str) -> bool:
    return len(rows.filter(condition)) > 0


def _columns(rows: duckdb.DuckDBPyRelation) -> list[Column]:
    columns = process_columns(rows)
    if _any(rows, "step IS NOT NULL"):
        columns.append(Column("step", "step"))
    else:
        columns.append(Column("from", "start_ns", format_time))
    columns.append(Column("time", "duration_ns", format_duration))
    if _any(rows, "step_count > 1"):
        columns.append(Column("steps", "step_count", "{:,}".format))
        columns.append(Column("slowest", "max_duration_ns", format_duration))
    [used] = rows.aggregate(", ".join(f"max({c.expression}) > 0" for c in _FIGURES)).fetchall()
    return columns + [column for column, is_used in zip(_FIGURES, used, strict=True) if is_used]


def _notes(rows: duckdb.DuckDBPyRelation) -> list[str]:
    notes = []
    if not _any(rows, "step IS NOT NULL"):
        notes.append(
            "these processes have no steps, so each row is a window of time. Call gputrail.step() "
            "once in each step. An imported trace gets them from ranges named ProfilerStep#N."
        )
    if _any(rows, "step_count > 1"):
        notes.append(
            "some rows are the sums of several steps, which were very short, are old, or came "
            "while the spool was filling or events were dropped."
        )
    if _any(rows, "gpu_graph_ns > 0"):
        notes.append(graph_note(EFFECT_OF_GRAPHS_ON_BUSY_TIME))
    return notes
