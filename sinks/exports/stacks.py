"""Totals by path, as the stacks of a flame graph."""

from collections.abc import Collection
from typing import Any, NamedTuple

from gputrail.schemas.errors import ExportError
from gputrail.schemas.models.exports import Extent, Measure
from gputrail.schemas.store.rows import TOO_LARGE, WINDOW_NS
from gputrail.sinks.exports import spans
from gputrail.sinks.query.store import Store


class Stack(NamedTuple):
    labels: dict[str, str]
    frames: list[str]  # the outermost first
    values: dict[Measure, int]  # its own, without those of the stacks that continue it


LABELS = ("service", "version", "host", "rank")

# --steps reads raw spans, as a rollup's row may cover several steps and cannot be divided.
_BY_STEP = """(
    SELECT *, start_ns - start_ns % getvariable('_window_ns') AS window_ns, 1 AS execution_count,
           duration_ns AS total_time_ns, self_ns AS self_time_ns, NULL AS window_length_ns
    FROM _spans WHERE duration_ns IS NOT NULL AND NOT unfinished
)"""


def stacks(store: Store, extent: Extent, measures: Collection[Measure]) -> list[Stack]:
    """The stacks that have any of these measures. GPU work or an allocation is a last frame."""
    labels = ", ".join(LABELS)
    # A range's own bytes include those of the ranges inside it, so allocations are counted instead.
    allocated = spans.window_condition(extent, f"start_ns - start_ns % {WINDOW_NS}", "NULL")
    rows = store.rows(
        f"""
        WITH parts AS (
            SELECT
                {labels}, path, name, kind,
                if(kind = 'range', self_time_ns, 0) AS host_time,
                if(kind = 'range', 0, total_time_ns) AS gpu_time,
                if(kind = 'range', execution_count, 0) AS host_count,
                if(kind = 'range', 0, execution_count) AS gpu_count
            FROM {_BY_STEP if extent.steps else "_rollups"}
            WHERE (kind = 'range' OR _is_gpu_work(kind)) AND {spans.window_condition(extent)}
            UNION ALL BY NAME
            SELECT {labels}, path, name, kind, bytes AS allocated FROM _spans
            WHERE {Measure.ALLOCATED in measures} AND kind = 'alloc' AND allocator IS NULL
              AND {allocated}
        )
        SELECT
            {labels}, path, name, kind,
            list_transform(_path_parts(path), lambda part: _unescaped(part)),
            [{", ".join(f"coalesce(sum({measure}), 0)" for measure in measures)}] AS totals
        FROM parts
        GROUP BY {labels}, path, name, kind HAVING list_max(totals) > 0
        ORDER BY {labels}, path, name, kind
        """
    )
    if any(sum(totals) >= TOO_LARGE for totals in zip(*(r[-1] for r in rows), strict=True)):
        raise ExportError("a total passes 2^63. Choose less with --service, --since or --until.")

    has_several_versions = len({row[:2] for row in rows}) > 1
    found = []
    for *given, path, name, kind, parts, totals in rows:
        if kind == "range":
            frames = parts or [name]
        else:
            outside = "(launch not seen)" if path is None else "(outside any range)"
            frames = [*(parts or [outside]), name]
        values = dict(zip(measures, totals, strict=True))
        found.append(labelled(given, frames, values, has_several_versions))
    return found


def labelled(
    given: list[Any], frames: list[str], values: dict[Measure, int], has_several_versions: bool
) -> Stack:
    """Make a stack with the `given` values of LABELS. Several versions each get a root frame."""
    own = {key: str(v) for key, v in zip(LABELS, given, strict=True) if v is not None}
    if has_several_versions:
        frames = [" ".join(label for label in given[:2] if label), *frames]
    return Stack(own, [frame or "(unnamed)" for frame in frames], values)
