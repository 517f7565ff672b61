"""The node table, and one node's charts and slowest executions."""

from collections import Counter
from itertools import pairwise

from gputrail.schemas.store.tables import BUCKETS_PER_DOUBLING, WINDOW_NS, ZERO_BUCKET
from gputrail.sinks.query.store import Store
from gputrail.sinks.web.page.scope import Json, Stretch

MAX_NODES = 20_000
SLOWEST = 10
MAX_RUNNING = 5

_PERCENTILES = ("p50", "p90", "p99")
_THE_NODE = "kind = $kind AND name = $name"


def _merged(rows: str, keys: str, figures: str = "") -> str:
    """A query for the totals by `keys`, with their merged histograms and the percentiles."""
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


def table(store: Store, stretch: Stretch) -> Json:
    figures = """
        _total(total_time_ns) AS total, _total(self_time_ns) AS self,
        _mean_ns(total_time_ns, execution_count) AS avg, _total(memory_allocated) AS allocated,
        _total(error_count) AS errors, any_value(short_name) AS short_name
    """
    merged = _merged(f"FROM {stretch.rows}", "kind, name", figures)
    nodes = stretch.scope.records(
        store,
        f"""SELECT * EXCLUDE (histogram) FROM ({merged})
            ORDER BY total DESC NULLS FIRST, kind, name LIMIT {MAX_NODES + 1}""",
    )
    return {"nodes": nodes[:MAX_NODES], "has_more": len(nodes) > MAX_NODES}


def running(store: Store, stretch: Stretch, is_wanted: str = "true") -> Json:
    """The nodes that began earlier and still ran, which no total holds. Those that fill most of the
    time come first, and of those the innermost. Rollups name only those that surely still ran."""
    scope = stretch.scope
    if stretch.is_close_up:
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
    found = scope.records(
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
    return {"running": found, "more_running": max(counts, default=0) - len(found)}


def charts(store: Store, stretch: Stretch, kind: str, name: str) -> Json:
    """Its histogram as [above, up to, count], and its rate and percentiles over time."""
    counted = f"SELECT coalesce(sum(execution_count), 0) FROM {stretch.rows} WHERE {_THE_NODE}"
    [(executions,)] = stretch.scope.ask(store, counted, kind=kind, name=name)
    # With only an execution or two in a step, the chart would show where the steps happen to fall.
    steps = stretch.steps(min(120, max(1, executions // 10, min(12, executions // 4))))
    rows = f"SELECT *, {steps.index('time_ns')} AS place FROM {stretch.rows} WHERE {_THE_NODE}"
    found = stretch.scope.records(store, _merged(rows, "place"), kind=kind, name=name)
    at = {row["place"]: row for row in found}
    series = {
        figure: [at[place][figure] if place in at else None for place in range(len(steps))]
        for figure in ("count", *_PERCENTILES)
    }
    rates = [
        (count or 0) * 1e9 / (end - start)
        for count, (start, end) in zip(series["count"], pairwise(steps.edges), strict=True)
    ]
    cells: Counter[int] = Counter()
    for row in found:
        cells.update({cell["bucket"]: cell["count"] for cell in row["histogram"]})
    histogram = [[*_bounds(bucket), count] for bucket, count in sorted(cells.items())]
    folded = _folded(store, stretch, kind, name)
    return series | {"edges": steps.offsets(), "rate": rates, "histogram": histogram} | folded


def _folded(store: Store, stretch: Stretch, kind: str, name: str) -> Json:
    """What the list of the slowest cannot have. A close-up has every execution raw."""
    [found] = stretch.scope.records(
        store,
        f"""SELECT coalesce(sum(execution_count), 0) AS folded, max(max_time_ns) AS slowest_folded
            FROM _folded
            WHERE {stretch.scope.where("window_ns")} AND {_THE_NODE}
              AND NOT {stretch.is_close_up}""",
        kind=kind,
        name=name,
    )
    return found


def _bounds(bucket: int) -> tuple[float, float]:
    if bucket == ZERO_BUCKET:
        return 0, 0
    return 2 ** ((bucket - 1) / BUCKETS_PER_DOUBLING), 2 ** (bucket / BUCKETS_PER_DOUBLING)


def slowest(store: Store, stretch: Stretch, kind: str, name: str) -> list[Json]:
    scope, narrowed = stretch.scope, "true"
    if not stretch.is_close_up:
        # The ten slowest are among the executions of the ten rows with the greatest maximum.
        windows = scope.ask(
            store,
            f"""SELECT DISTINCT window_ns FROM (
                    FROM {stretch.rows} WHERE {_THE_NODE} ORDER BY max_time_ns DESC LIMIT {SLOWEST}
                )""",
            kind=kind,
            name=name,
        )
        tests = [f"start_ns BETWEEN {at} AND {at + scope.window_ns - 1}" for (at,) in windows]
        narrowed = " OR ".join(tests) or "false"
    return scope.records(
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
