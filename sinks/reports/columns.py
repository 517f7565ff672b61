"""The columns of the reports' tables, as SQL expressions with a heading and a format."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TextIO

import duckdb

from gputrail.schemas.models.reports import Format
from gputrail.sinks.reports.render import render

_NAMESPACES = re.compile(r"^void |(\b\w+|\(anonymous namespace\))::", re.ASCII)
_KERNEL_CHARACTERS = 70

# This is how PyTorch's profiler names the Python frames that it records with with_stack=True.
IS_PYTHON_FRAME = r"(kind = 'span' AND regexp_matches(name, '\(\d+\): |^<built-in '))"


class Column(NamedTuple):
    heading: str
    expression: str
    format: Callable[[Any], str] = str


def show(
    rows: duckdb.DuckDBPyRelation,
    columns: Sequence[Column],
    out: TextIO,
    form: Format = Format.TABLE,
) -> bool:
    """Write the rows, and say whether there were any. CSV and JSON ignore `columns`."""
    if form is not Format.TABLE:
        return render(rows, form, out)
    chosen = ", ".join(f'{column.expression} AS "{column.heading}"' for column in columns)
    formats = {column.heading: column.format for column in columns}
    return render(rows.project(chosen), Format.TABLE, out, formats)


# The order in which processes and their devices are listed.
BY_PROCESS = "service, version, run, rank, host, process, device"


def process_columns(rows: duckdb.DuckDBPyRelation) -> list[Column]:
    """The labels that are needed to tell these rows' processes apart."""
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
    ]
    return [column for needed, column in columns if needed]


def start_of(text: str, characters: int) -> str:
    """An expression for a text that is cut to fit a table."""
    return f"if(length({text}) > {characters}, left({text}, {characters - 3}) || '...', {text})"


def display_name(kind: str, name: str) -> str:
    """A node's name as the tables and the page show it.

    A kernel loses its namespaces. Unlike its stored `short_name`, it keeps the template arguments
    that tell it from its siblings.
    """
    return _NAMESPACES.sub("", name) if kind == "kernel" else name


def _format_node(kind_and_name: str) -> str:
    kind, name = json.loads(kind_and_name)
    shown = display_name(kind, name)
    is_too_long = kind == "kernel" and len(shown) > _KERNEL_CHARACTERS
    return f"{shown[: _KERNEL_CHARACTERS - 3]}..." if is_too_long else shown


NODE_NAME = Column("name", "[kind, coalesce(name, '-')]", _format_node)


def tail_of(path: str) -> str:
    """An expression for a path in a table. A long one keeps its end, which says the most."""
    return f"""CASE WHEN {path} = '' THEN '(outside any range)'
                    WHEN length({path}) > 80 THEN '...' || right({path}, 77) ELSE {path} END"""
