"""The `stragglers` report: the ranks that the others wait for."""

from itertools import groupby
from typing import TextIO

import duckdb
import pyarrow as pa

from gputrail.schemas.models.reports import Format, Selection
from gputrail.sinks.query import filters
from gputrail.sinks.query.connection import scratch
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.caveats import graph_note
from gputrail.sinks.reports.columns import Column, show, tail_of
from gputrail.sinks.reports.late_ranks import Rank, describe_attempt
from gputrail.sinks.reports.render import format_duration

_TABLE_RANKS = 32  # of each attempt
_ORDER = "service, version, run, attempt, confidence IS NULL, late_ns DESC, rank, pid"

_COLUMNS = [
    *(Column(name, name) for name in ("service", "version", "run")),
    Column("attempt", "if(max(attempt) OVER () > 1, attempt, NULL)"),
    *(Column(name, name) for name in ("host", "rank", "pid", "device", "verdict", "confidence")),
    Column("late by", "late_ns", lambda ns: format_duration(max(ns, 0))),
    Column("share", "late_share", lambda share: f"{max(share, 0):.1%}"),
    *(Column(name, f"{name}_ns", format_duration) for name in ("waited", "step")),
    Column("own", "outside_ns", format_duration),
    Column(
        "extra time in",
        f"coalesce({tail_of('extra_path')}, if(extra_kind = 'kernel', 'kernels', extra_phase))",
    ),
]

_NO_RANKS = (
    "no collectives seen, and no selected process has a rank, so it cannot be told whether one is "
    "late. Record all the ranks, as with `gputrail run -- torchrun ...`, or import their traces."
)


def judged_ranks(store: Store, selection: Selection) -> pa.Table:
    """The view's rows, on all hosts and of all ranks, as a rank is late only beside the others."""
    lacks_records = store.rows(
        "SELECT 1 FROM _job_batches ANTI JOIN _processes_with_records() USING (process) "
        "WHERE event_count > 0 LIMIT 1"
    )
    ranks = filters.call(
        "stragglers_where" if lacks_records else "_recorded_stragglers_where",
        only_service=selection.service,
        only_version=selection.version,
        since_ns=selection.since_ns,
        until_ns=selection.until_ns,
    )
    # A relation would be bound twice, which takes long for this query.
    with store.computed("_judged_ranks", f"FROM {ranks}"):
        return store.sql(f"FROM _judged_ranks ORDER BY {_ORDER}").to_arrow_table()


def by_attempt(ranks: list[Rank]) -> list[list[Rank]]:
    """Split the rows of judged_ranks() into the ranks that ran together."""
    attempts = groupby(ranks, lambda r: (r["service"], r["version"], r["run"], r["attempt"]))
    return [list(together) for _, together in attempts]


def print_stragglers(store: Store, selection: Selection, form: Format, out: TextIO) -> list[str]:
    """Print the ranks, and return the findings. CSV and JSON have every row and column."""
    rows = judged_ranks(store, selection)
    all_ranks = rows.to_pylist()
    restarted = {rank["run"] for rank in all_ranks if rank["attempt"] > 1}

    def is_selected(rank: Rank) -> bool:
        return selection.host in (None, rank["host"])

    attempts = [together for together in by_attempt(all_ranks) if any(map(is_selected, together))]
    rows = rows.filter(pa.array(map(is_selected, all_ranks), pa.bool_()))
    ranks = list(filter(is_selected, all_ranks))
    findings = [
        f"{_name(together[0], together[0]['run'] in restarted)}: {finding}"
        for together in attempts
        for finding in describe_attempt(together)
    ]
    if any(rank["has_whole_graphs"] for rank in ranks):
        findings.append(graph_note("Only the waits outside them were measured"))

    if form is not Format.TABLE:
        show(scratch().from_arrow(rows), _COLUMNS, out, form)
    elif ranks:
        is_shown = [
            place < _TABLE_RANKS for some in by_attempt(ranks) for place in range(len(some))
        ]
        _show_table(scratch().from_arrow(rows.filter(is_shown)), out)
        if not all(is_shown):
            findings.append(f"a run's {_TABLE_RANKS} latest ranks are shown. CSV has all.")
    return findings or [_NO_RANKS]


def _show_table(rows: duckdb.DuckDBPyRelation, out: TextIO) -> None:
    """Leave out the columns that are empty."""
    cells = rows.project(", ".join(f'{c.expression} AS "{c.heading}"' for c in _COLUMNS))
    [counts] = cells.aggregate("count(COLUMNS(*))").fetchall()
    show(rows, [column for column, count in zip(_COLUMNS, counts, strict=True) if count], out)


def _name(rank: Rank, was_restarted: bool) -> str:
    version = "" if rank["version"] is None else f" version {rank['version']!r}"
    attempt = f", attempt {rank['attempt']}" if was_restarted else ""
    return f"{rank['service']!r}{version}, run {rank['run']}{attempt}"
