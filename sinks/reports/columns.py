"""What the reports over filtered views share: asking for the rows, and laying them out."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TextIO

import duckdb
import pyarrow.compute as pc

from gputrail.schemas.models.reports import Format, Selection
from gputrail.sinks.query import filters
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.render import render

# A kernel's name can fill a screen. Its template arguments are what tell it from its siblings.
_BARE = r"regexp_replace(name, '^void |(\w+|\(anonymous namespace\))::', '', 'g')"
READABLE_NAME = f"""
    CASE WHEN kind != 'kernel' THEN name
         WHEN length({_BARE}) > 70 THEN left({_BARE}, 67) || '...'
         ELSE {_BARE} END AS name
"""

# How PyTorch's profiler names the Python frames that it records with with_stack=True.
IS_PYTHON_FRAME = r"(kind = 'span' AND regexp_matches(name, '\(\d+\): |^<built-in '))"


class Column(NamedTuple):
    heading: str
    expression: str
    spell: Callable[[Any], str] = str


def filtered(store: Store, view: str, selection: Selection, **more: int) -> duckdb.DuckDBPyRelation:
    """The view's rows for this selection, worked out once however often they are read.

    Rows that are a process's get its `run` as a last column.
    """
    rows = store.sql(f"FROM {filters.view_where(view, selection, **more)}").to_arrow_table()
    if "process" in rows.column_names:
        runs = store.sql("SELECT process, run FROM _run_members").to_arrow_table()
        places = pc.index_in(rows["process"], runs["process"].combine_chunks())
        rows = rows.append_column("run", runs["run"].take(places))
    return duckdb.from_arrow(rows)


def show(rows: duckdb.DuckDBPyRelation, columns: Sequence[Column], out: TextIO) -> bool:
    """Write a table for people, and say whether it had rows."""
    chosen = ", ".join(f'{column.expression} AS "{column.heading}"' for column in columns)
    spell = {column.heading: column.spell for column in columns}
    return render(rows.project(chosen), Format.TABLE, out, spell)


# The order in which processes and their devices are listed.
BY_PROCESS = "service, version, run, rank, host, process, device"


def process_columns(rows: duckdb.DuckDBPyRelation) -> list[Column]:
    """The labels that it takes to tell these rows' processes apart, and the device."""
    [(services, versions, reruns, hosts, ranked, alike)] = rows.aggregate(
        """count(DISTINCT [service]), count(DISTINCT [version]),
           count(DISTINCT (service, version, run)) > count(DISTINCT (service, version)),
           count(DISTINCT [host]), count(rank),
           count(DISTINCT process) > count(DISTINCT (service, version, run, host, rank))"""
    ).fetchall()
    columns = [
        (services > 1, Column("service", "service")),
        (versions > 1, Column("version", "version")),
        (reruns, Column("run", "run")),
        (hosts > 1, Column("host", "host")),
        (ranked, Column("rank", "rank")),
        (alike, Column("process", "left(process, 8)")),
        (True, Column("device", "device")),
    ]
    return [column for needed, column in columns if needed]


def start_of(text: str, characters: int) -> str:
    """An expression for a text that is cut to fit a table."""
    return f"if(length({text}) > {characters}, left({text}, {characters - 3}) || '...', {text})"


def tail_of(path: str) -> str:
    """An expression for a path in a table. Its end says the most."""
    return f"""CASE WHEN {path} = '' THEN '(outside any range)'
                    WHEN length({path}) > 80 THEN '...' || right({path}, 77) ELSE {path} END"""
