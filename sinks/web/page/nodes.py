"""The node table, and one node's charts and slowest executions."""

from collections import Counter
from itertools import pairwise

from gputrail.schemas.store.rows import BUCKETS_PER_DOUBLING, WINDOW_NS, ZERO_BUCKET
from gputrail.sinks.query.store import Store
from gputrail.sinks.web.page.scope import (
    MAX_BINS,
    Json,
    TimeRange,
    fetch,
    records,
    with_display_names,
)

MAX_NODES = 20_000
SLOWEST = 10
MAX_RUNNING = 5

_PERCENTILES = ("p50", "p90", "p99")
_THE_NODE = "kind = $kind AND name = $name"


def _merged(rows: str, keys: str, figures: str = "") -> str:
    """Returns a query of the totals by `keys`, with merged histograms and percentiles."""
    percentiles = ", ".join(
        f"_percentile_ns(histogram, count, {name[1:]}, min, max) AS {name}" for name in _PERCENTILES
    )
    return f"""
        WITH chosen AS NOT MATERIALIZED ({rows}), buckets AS (
            SELECT {keys}, cell.bucket AS bucket, sum(cell.count)::BIGINT AS count
            FROM (SELECT {keys}, unnest(histogram) AS cell FROM chosen)
            GROUP BY ALL
        ), histograms AS (
            SELECT {keys}, list({{'bucket': bucket, 'count': count}}) AS histogram
            FROM buckets GROUP BY ALL
        ), totals AS (
            SELECT
                {keys}, _total(execution_count) AS count,
                min(min_time_ns) AS min, max(max_time_ns) AS max, {figures}
            FROM chosen GROUP BY {keys}
        )
        SELECT *, {percentiles} FROM totals JOIN histograms USING ({keys})
    """


def table(store: Store, time_range: TimeRange) -> Json:
    figures = """
        _total(total_time_ns) AS total, _total(self_time_ns) AS self,
        _mean_ns(total_time_ns, execution_count) AS avg, _total(memory_allocated) AS allocated,
        _total(error_count) AS errors, any_value(short_name) AS short_name
    """
    merged = _merged(f"FROM {time_range.node_rows()}", "kind, name", figures)
    nodes = records(
        store,
        f"""SELECT * EXCLUDE (histogram) FROM ({merged})
            ORDER BY total DESC NULLS FIRST, kind, name LIMIT {MAX_NODES + 1}""",
    )
    return {"nodes": with_display_names(nodes[:MAX_NODES]), "has_more": len(nodes) > MAX_NODES}


def running(store: Store, time_range: TimeRange, is_wanted: str = "true") -> Json:
    """Returns the nodes that began earlier and still ran, which no total holds.

    Those that fill most of the time come first, and of those the innermost. Rollups name only the
    nodes that surely still ran.
    """
    scope = time_range.scope
    if time_range.is_close_up:
        earlier = f"""
            SELECT kind, name, start_ns AS began_ns, duration_ns FROM _spans
            WHERE {scope.overlapping(store)} AND start_ns < {scope.since_ns}
        """
    else:
        earlier = f"""
            SELECT kind, name, window_ns AS began_ns, max_time_ns AS duration_ns FROM _rollups
            WHERE {scope.labelled} AND window_ns < {scope.since_ns} AND max_time_ns > {WINDOW_NS}
              AND max_time_ns > {scope.since_ns} - window_ns
        """
    found = records(
        store,
        f"""
        SELECT kind, name, max(duration_ns) AS longest, count(*) OVER () AS nodes
        FROM ({earlier}) WHERE {is_wanted}
        GROUP BY kind, name
        ORDER BY least(max(began_ns::HUGEINT + duration_ns), {scope.until_ns}) DESC,
                 max(began_ns) DESC, longest, kind, name
        LIMIT {MAX_RUNNING}
        """,
    )
    counts = [node.pop("nodes") for node in found]
    return {
        "running": with_display_names(found),
        "more_running": max(counts, default=0) - len(found),
    }


def charts(store: Store, time_range: TimeRange, kind: str, name: str) -> Json:
    """Returns a node's histogram as [above, up to, count], and its figures over time."""
    rows = f"{time_range.node_rows()} WHERE {_THE_NODE}"
    counted = f"SELECT coalesce(sum(execution_count), 0) FROM {rows}"
    [(executions,)] = fetch(store, counted, kind=kind, name=name)
    # With only an execution or two in a bin, the chart would show where the bins happen to fall.
    axis = time_range.axis(min(MAX_BINS, max(1, executions // 10, min(12, executions // 4))))
    rows = f"{time_range.node_rows(axis.bin_ns)} WHERE {_THE_NODE}"
    rows = f"SELECT *, {axis.bin_of('time_ns')} AS bin FROM {rows}"
    found = records(store, _merged(rows, "bin"), kind=kind, name=name)
    at = {row["bin"]: row for row in found}
    series = {
        figure: [at[number][figure] if number in at else None for number in range(len(axis))]
        for figure in ("count", *_PERCENTILES)
    }
    rates = [
        (count or 0) * 1e9 / (end - start)
        for count, (start, end) in zip(series["count"], pairwise(axis.edges), strict=True)
    ]
    cells: Counter[int] = Counter()
    for row in found:
        cells.update({cell["bucket"]: cell["count"] for cell in row["histogram"]})
    histogram = [[*_bounds(bucket), count] for bucket, count in sorted(cells.items())]
    folded = _folded(store, time_range, kind, name)
    return series | {"edges": axis.offsets(), "rate": rates, "histogram": histogram} | folded


def _folded(store: Store, time_range: TimeRange, kind: str, name: str) -> Json:
    """Counts the folded executions, which the list of the slowest lacks. A close-up has none."""
    [found] = records(
        store,
        f"""SELECT coalesce(sum(execution_count), 0) AS folded, max(max_time_ns) AS slowest_folded
            FROM _folded
            WHERE {time_range.scope.where("window_ns")} AND {_THE_NODE}
              AND NOT {time_range.is_close_up}""",
        kind=kind,
        name=name,
    )
    return found


def _bounds(bucket: int) -> tuple[float, float]:
    if bucket == ZERO_BUCKET:
        return 0, 0
    return 2 ** ((bucket - 1) / BUCKETS_PER_DOUBLING), 2 ** (bucket / BUCKETS_PER_DOUBLING)


def slowest(store: Store, time_range: TimeRange, kind: str, name: str) -> list[Json]:
    scope, narrowed = time_range.scope, "true"
    if not time_range.is_close_up:
        # The ten slowest are among the executions of the ten rows with the greatest maximum.
        windows = fetch(
            store,
            f"""SELECT DISTINCT window_ns FROM (
                    FROM {time_range.rows} WHERE {_THE_NODE}
                    ORDER BY max_time_ns DESC LIMIT {SLOWEST}
                )""",
            kind=kind,
            name=name,
        )
        tests = [f"start_ns BETWEEN {at} AND {at + scope.window_ns - 1}" for (at,) in windows]
        narrowed = " OR ".join(tests) or "false"
    return records(
        store,
        f"""
        SELECT start_ns::VARCHAR AS start, duration_ns AS duration, process, host, rank, pid,
               device, step::VARCHAR AS step, path, status
        FROM _spans
        WHERE {scope.where("start_ns")} AND ({narrowed}) AND {_THE_NODE}
          AND duration_ns IS NOT NULL AND NOT unfinished
        ORDER BY duration_ns DESC, start_ns LIMIT {SLOWEST}
        """,
        kind=kind,
        name=name,
    )
