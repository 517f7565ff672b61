"""The times in which the timeline lacks events, on the host and on the GPUs of each process."""

from gputrail.sinks.query.store import Store
from gputrail.sinks.web.page.scope import Json, Scope, fetch, records

ON_STREAM = "(_is_gpu_work(kind) OR kind = 'gpu_range')"

# A range that is longer than this is taken to hold other steps than its own.
_LONGEST_NS = 10**9


def folded_times(store: Store, scope: Scope) -> list[Json]:
    """Returns the times as offsets from the scope's start.

    A summary may reach across raw steps between its executions, so those are taken out.
    """
    times = f"{scope.since_ns}, {scope.until_ns}"
    reaches = f"{scope.labelled} AND end_ns >= {scope.since_ns} AND start_ns < {scope.until_ns}"
    if not fetch(store, f"SELECT 1 FROM _folded WHERE {reaches} LIMIT 1"):
        return []
    return records(
        store,
        f"""
        WITH lacking AS (
            SELECT
                process, {ON_STREAM} AS on_gpu, first_step IS NOT NULL AS by_step, start_ns, end_ns
            FROM _summaries(NULL, NULL, NULL, NULL, {times})
            WHERE is_lacking AND process IN (SELECT process FROM _folded WHERE {reaches})
        ), whole AS (
            SELECT s.process, on_gpu, min(start_ns) AS start_ns, max(end_ns) AS end_ns
            FROM (
                SELECT
                    process, {ON_STREAM} AS on_gpu, step, min(start_ns) AS start_ns,
                    max(start_ns + if(duration_ns < {_LONGEST_NS}, duration_ns, 0)) AS end_ns
                FROM _spans WHERE {scope.overlapping(store)} AND step IS NOT NULL
                  AND duration_ns IS NOT NULL AND start_ns > {scope.since_ns - _LONGEST_NS}
                GROUP BY ALL
            ) AS s
            ASOF LEFT JOIN (
                FROM _folded_intervals(NULL, NULL, NULL, NULL, {times}) WHERE by_step
            ) AS h ON s.process = h.process AND step >= h.first
            WHERE coalesce(step > h.last, true)
            GROUP BY s.process, on_gpu, h.last
        ), _shaded AS (
            SELECT (process, on_gpu) AS owner, false AS by_step, start_ns AS first, end_ns AS last,
                   true AS a, NOT lacking.by_step AS b
            FROM lacking
            UNION ALL
            SELECT
                (process, on_gpu), false,
                coalesce(max(end_ns) OVER earlier, 0), start_ns, false, true
            FROM (
                FROM whole
                UNION ALL
                SELECT DISTINCT process, on_gpu, getvariable('_too_large'), NULL FROM lacking
            )
            WINDOW earlier AS (
                PARTITION BY process, on_gpu ORDER BY start_ns
                ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
            )
            QUALIFY coalesce(max(end_ns) OVER earlier, 0) < start_ns
        )
        SELECT
            owner[1] AS process, owner[2] AS on_gpu,
            list([greatest(first, {scope.since_ns}) - {scope.since_ns},
                  least(last, {scope.until_ns}) - {scope.since_ns}] ORDER BY first) AS times
        FROM _overlaps_of('_shaded')
        WHERE last > {scope.since_ns} AND first < {scope.until_ns}
        GROUP BY owner ORDER BY owner
        """,
    )
