"""The `top` report: the nodes that take the most."""

from collections.abc import Callable
from typing import Any, TextIO

import duckdb

from gputrail.schemas.models.reports import Format, Order, Selection
from gputrail.sinks.query import filters
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.columns import IS_PYTHON_FRAME, NODE_NAME, Column, show
from gputrail.sinks.reports.render import format_bytes, format_duration

# The table's heading for each figure, its column in node_stats, and its format.
_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "count": ("execution_count", "{:,}".format),
    "total": ("total_time_ns", format_duration),
    "self": ("self_time_ns", format_duration),
    "avg": ("avg_time_ns", format_duration),
    "p50": ("p50_ns", format_duration),
    "p99": ("p99_ns", format_duration),
    "max": ("max_time_ns", format_duration),
    "memory": ("memory_allocated", format_bytes),
    "score": ("performance_score", "{:,.1f}".format),
}


def top_query(selection: Selection, order: Order, limit: int) -> str:
    return f"""
        FROM {filters.selected_nodes(selection)}
        ORDER BY {_FIGURES[order][0]} DESC NULLS LAST, service, version, kind, name
        LIMIT {limit:d}
        """


def print_top(
    store: Store, selection: Selection, order: Order, limit: int, form: Format, out: TextIO
) -> list[str] | None:
    """Print the nodes and return notes, or None if none matched. CSV and JSON have node_stats."""
    with store.computed("top_nodes", top_query(selection, order, limit)):
        return _print(store.sql("FROM top_nodes"), selection, order, form, out)


def _print(
    nodes: duckdb.DuckDBPyRelation, selection: Selection, order: Order, form: Format, out: TextIO
) -> list[str] | None:
    labels = [name for name in ("service", "version", "kind") if getattr(selection, name) is None]
    columns = [*(Column(name, name) for name in labels), NODE_NAME]
    columns += [
        Column(name, *_FIGURES[name])
        for name in _FIGURES
        if name != "score" or order is Order.SCORE
    ]
    if not show(nodes, columns, out, form):
        return None
    frames_lead = selection.kind is None and len(nodes.limit(3).filter(IS_PYTHON_FRAME))
    if form is Format.TABLE and frames_lead:
        return [
            "Python frames (kind span) lead this list, and idle threads have them too. For "
            "operators add --kind range, and for the GPU's work --kind kernel."
        ]
    return []
