"""What a capture's Python stacks say: where each stepping thread's wall time went."""

import duckdb

from gputrail.sinks.query.connection import scratch
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.capture_processes import BY_WORKER, MAX_LISTED
from gputrail.sinks.reports.columns import Column, start_of
from gputrail.sinks.reports.render import format_duration

_FEWEST_ROWS_EACH = 3
_LEAST_SHARE = 0.01
_FEWEST_SAMPLES_OF_A_STEP = 3
_OTHER_FUNCTIONS = 3
_FEWEST_SAMPLES_OF_ANOTHER_THREAD = 5

LOCATIONS = f"""
    FROM capture_locations_of($id::VARCHAR) ORDER BY {BY_WORKER}, process, wall_ns DESC, location
"""

FUNCTIONS = """
    WITH innermost AS (
        SELECT functions[-1] AS function, files[-1] AS file, _total(wall_ns) AS own_ns
        FROM _stepping_samples WHERE capture_id = $id::VARCHAR GROUP BY ALL
    )
    SELECT
        hot.*,
        coalesce(own_ns, 0) AS self_wall_ns,
        self_wall_ns / nullif(sum(own_ns) OVER (), 0) AS self_wall_share
    FROM hot_functions_where(capture_id := $id::VARCHAR) AS hot
    LEFT JOIN innermost USING (function, file)
    ORDER BY self_wall_ns DESC, self_samples DESC, self_waiting_samples DESC, total_samples DESC,
        function, file
"""

BUSY_OTHER_THREADS = f"""
    SELECT thread_name, function, file, _total(samples) AS running_samples
    FROM stack_samples AS s JOIN _stepping_threads AS t USING (capture_id, process)
    WHERE capture_id = $id::VARCHAR AND s.thread_id != t.thread_id AND state = 'running'
    GROUP BY ALL
    HAVING running_samples >= {_FEWEST_SAMPLES_OF_ANOTHER_THREAD}
    ORDER BY running_samples DESC, thread_name, function, file
    LIMIT {_OTHER_FUNCTIONS}
"""

# A waiting thread's row can run on through several steps, and each gets its own part.
_HOLDERS = f"""
    WITH parts AS (
        SELECT
            process, chosen.step, location, samples, wall_ns,
            if(
                stacks.step IS NULL,
                least(start_ns + wall_ns, to_ns) - greatest(start_ns, from_ns),
                if(start_ns BETWEEN from_ns AND to_ns AND stacks.step = chosen.step, wall_ns, 0)
            ) AS part_ns
        FROM _capture_stacks($id::VARCHAR) AS stacks
        JOIN (
            SELECT
                unnest($processes::VARCHAR[]) AS process, unnest($steps::BIGINT[]) AS step,
                unnest($starts::BIGINT[]) AS from_ns, unnest($ends::BIGINT[]) AS to_ns
        ) AS chosen USING (process)
    )
    SELECT process, step, location, _total(part_ns) AS location_ns
    FROM parts
    WHERE part_ns > 0
    GROUP BY process, step, location
    HAVING sum(samples * (part_ns / wall_ns)) >= {_FEWEST_SAMPLES_OF_A_STEP}
    QUALIFY row_number() OVER (PARTITION BY process, step ORDER BY location_ns DESC, location) = 1
"""

# A table has the file's name without its folders.
SHORT_LOCATION = start_of(r"regexp_replace(location, ' \(.*/', ' (')", 70)
_FILE = Column("file", "if(length(file) > 50, '...' || right(file, 47), file)")


def percent(share: float) -> str:
    return f"{share:.1%}"


def longest_of_each_process(rows: duckdb.DuckDBPyRelation, limit: int) -> duckdb.DuckDBPyRelation:
    """Shares `limit` rows of LOCATIONS out among the first processes, with a few for each."""
    [(processes,)] = rows.aggregate("count(DISTINCT process)").fetchall()
    each = min(limit, max(limit // max(processes, 1), _FEWEST_ROWS_EACH))
    numbered = rows.project(
        f"""*, row_number() OVER (PARTITION BY process ORDER BY wall_ns DESC, location) AS place,
            dense_rank() OVER (ORDER BY {BY_WORKER}, process) AS worker"""
    )
    kept = f"place <= {each:d} AND share >= {_LEAST_SHARE} AND worker <= {MAX_LISTED}"
    return numbered.filter(kept).order("worker, place")


def with_holders(
    store: Store, capture_id: str, steps: duckdb.DuckDBPyRelation
) -> duckdb.DuckDBPyRelation:
    """Adds the `location` that had the most of each of these few steps, and its `location_ns`."""
    chosen = steps.project("process, step, start_ns, start_ns + seen_ns").fetchall()
    names = "processes", "steps", "starts", "ends"
    lists = {name: [row[i] for row in chosen] for i, name in enumerate(names)}
    holders = store.sql(_HOLDERS, {"id": capture_id, **lists}).to_arrow_table()
    return steps.join(scratch().from_arrow(holders), "process, step", how="left")


def location_columns() -> list[Column]:
    return [
        Column("time", "wall_ns", format_duration),
        Column("share", "share", percent),
        Column("waiting", "waiting_ns", format_duration),
        Column("location", SHORT_LOCATION),
        Column("mostly in", "function"),
    ]


def function_columns(_: duckdb.DuckDBPyRelation) -> list[Column]:
    return [
        Column("function", "function"),
        Column("wall", "self_wall_share", percent),
        Column("self", "self_share", percent),
        Column("total", "total_share", percent),
        Column("samples", "self_samples", "{:,}".format),
        Column("waiting", "self_waiting_samples", "{:,}".format),
        _FILE,
    ]


OTHER_THREAD_COLUMNS = [
    Column("thread", "thread_name"),
    Column("function", "function"),
    Column("samples", "running_samples", "{:,}".format),
    _FILE,
]
