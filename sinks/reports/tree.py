"""`top --tree`: the heaviest paths, each under its parent."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TextIO

from gputrail.schemas.models.reports import Format, Order, Selection
from gputrail.sinks.query import filters
from gputrail.sinks.query.connection import scratch
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.columns import Column, show, start_of
from gputrail.sinks.reports.render import format_duration

_Row = dict[str, Any]
_Key = tuple[str | None, str | None, str | None]

# A path ranks by the largest of these figures in it or below it, so never above its parent.
RANKED_BY = {
    Order.TOTAL: ("total_time_ns", "gpu_time_ns"),
    Order.SELF: ("self_time_ns",),
    Order.COUNT: ("execution_count",),
    Order.GPU: ("gpu_time_ns",),
}

_HOST = [
    Column("count", "execution_count", "{:,}".format),
    Column("total", "total_time_ns", format_duration),
    Column("self", "self_time_ns", format_duration),
]
_GPU = [
    Column("gpu", "gpu_time_ns", format_duration),
    Column("gpu self", "gpu_self_time_ns", format_duration),
]
_LABEL = f"""
    CASE WHEN path IS NULL THEN '(GPU work with no launch)'
         WHEN path = '' THEN '(outside any range)'
         ELSE repeat('  ', depth - 1) || {start_of("name", 70)} END
"""


@dataclass(frozen=True)
class Pruning:
    order: Order
    limit: int
    depth: int | None


def print_tree(
    store: Store, selection: Selection, pruning: Pruning, form: Format, out: TextIO
) -> list[str] | None:
    """Print the tree, and return notes for the reader, or None if no path matched."""
    paths = store.sql(f"FROM {filters.view_where('path_tree', selection)}").to_arrow_table()
    rows = paths.to_pylist()
    kept = _prune(rows, pruning)
    shown = scratch().from_arrow(paths.take(kept) if kept else paths[:0])
    labels = [name for name in ("service", "version") if getattr(selection, name) is None]
    columns = [*(Column(name, name) for name in labels), *_HOST]
    if any(row["gpu_time_ns"] is not None for row in rows):
        columns += _GPU
    show(shown, [*columns, Column("path", _LABEL)], out, form)
    notes = []
    if len(kept) < len(rows):
        notes.append(
            f"{len(kept):,} of {len(rows):,} paths are shown. Raise --limit or --depth for more."
        )
    if any(rows[i]["depth"] and rows[i]["execution_count"] is None for i in kept):
        notes.append("a range with no count has not ended, or began outside the chosen time.")
    return notes if rows else None


def _prune(rows: list[_Row], pruning: Pruning) -> list[int]:
    """The positions of the rows to show, in order. The rows that are no range always stay."""

    def key(row: _Row, column: str = "path") -> _Key:
        return row["service"], row["version"], row[column]

    weights: dict[_Key, int] = defaultdict(int)
    for row in sorted(rows, key=lambda row: -row["depth"]):
        figures = [row[name] or 0 for name in RANKED_BY[pruning.order]]
        weight = weights[key(row)] = max(weights[key(row)], *figures)
        if row["parent_path"]:
            parent = key(row, "parent_path")
            weights[parent] = max(weights[parent], weight)

    def sort_key(i: int) -> tuple[int, int, str]:
        return -weights[key(rows[i])], rows[i]["depth"], repr(key(rows[i]))

    ranked = sorted(range(len(rows)), key=sort_key)
    ranges = [i for i in ranked if 0 < rows[i]["depth"] <= (pruning.depth or len(rows))]
    not_ranges = [i for i in ranked if rows[i]["depth"] == 0]
    roots: dict[tuple[str | None, ...], list[int]] = defaultdict(list)
    children: dict[_Key, list[int]] = defaultdict(list)
    for i in ranges[: pruning.limit] + not_ranges:
        row = rows[i]
        parent = key(row, "parent_path")
        (children[parent] if row["parent_path"] else roots[parent[:2]]).append(i)
    tops = [i for tree in roots.values() for i in tree]
    return list(_depth_first(tops, lambda i: children[key(rows[i])]))


def _depth_first(tops: list[int], children_of: Callable[[int], list[int]]) -> Iterator[int]:
    waiting = tops[::-1]
    while waiting:
        yield (node := waiting.pop())
        waiting += reversed(children_of(node))
