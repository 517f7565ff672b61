-- The steps and times in which `spans` lacks executions, as they were folded. A view that reads raw
-- spans must leave these out.

-- The summaries of folded executions. One `is_lacking` unless a trigger kept all of them raw too.
CREATE MACRO _summaries_of(processes_table, since_ns, until_ns) AS TABLE
WITH summed AS NOT MATERIALIZED (
    SELECT
        process, kind, name, path, device, window_ns, start_ns, end_ns, first_step, last_step,
        execution_count, total_time_ns, _length(window_length_ns) AS length_ns
    FROM _folded SEMI JOIN query_table(processes_table) USING (process)
    WHERE _in_time(start_ns, end_ns, since_ns, until_ns)
)
SELECT
    f.*,
    count(s.process) != max(execution_count) OR sum(s.duration_ns) != max(total_time_ns) AS is_lacking
FROM summed AS f
LEFT JOIN (FROM _spans, (SELECT DISTINCT length_ns FROM summed) WHERE folded) AS s
  ON s.process = f.process AND s.kind = f.kind AND s.name = f.name
 AND s.path IS NOT DISTINCT FROM f.path AND s.device IS NOT DISTINCT FROM f.device
 AND (s.step IS NULL) = (f.first_step IS NULL)
 AND s.start_ns - s.start_ns % s.length_ns = f.window_ns AND s.length_ns = f.length_ns
 AND s.start_ns >= f.start_ns AND s.start_ns + s.duration_ns <= f.end_ns
GROUP BY ALL;

CREATE MACRO _summaries(service, version, host, rank, since_ns, until_ns) AS TABLE
WITH _summed_up AS MATERIALIZED (FROM _processes_where(service, version, host, rank, since_ns, until_ns))
FROM _summaries_of('_summed_up', since_ns, until_ns);

CREATE MACRO _overlaps_of(parts) AS TABLE
-- For each `owner` and `by_step`, finds the intervals that lie both in a part with `a` and in one with `b`.
WITH edges AS (
    SELECT
        owner, by_step, edge,
        least(sum(sum(if(a, sign, 0))) OVER so_far, sum(sum(if(b, sign, 0))) OVER so_far) > 0 AS inside
    FROM (
        SELECT *, unnest([first::HUGEINT, last::HUGEINT + 1]) AS edge, unnest([1, -1]) AS sign
        FROM query_table(parts)
    )
    GROUP BY owner, by_step, edge
    WINDOW so_far AS (PARTITION BY owner, by_step ORDER BY edge)
)
SELECT
    owner, by_step, TRY_CAST(edge AS BIGINT) AS first,
    TRY_CAST(lead(edge) OVER (PARTITION BY owner, by_step ORDER BY edge) - 1 AS BIGINT) AS last
FROM (
    FROM edges
    QUALIFY inside != lag(inside, 1, false) OVER (PARTITION BY owner, by_step ORDER BY edge)
)
QUALIFY inside;

CREATE MACRO _folded_intervals_of(processes_table, since_ns, until_ns) AS TABLE
-- `first` and `last` are steps if `by_step`, and else times. A process's intervals do not overlap.
WITH lacking AS MATERIALIZED (
    SELECT
        process, first_step IS NOT NULL AS by_step, window_ns,
        coalesce(first_step, start_ns) AS first, coalesce(last_step, end_ns) AS last
    FROM _summaries_of(processes_table, since_ns, until_ns)
    WHERE is_lacking
    GROUP BY ALL
), _interval_parts AS (
    SELECT process AS owner, by_step, first, last, true AS a, NOT by_step AS b FROM lacking
    UNION ALL
    -- Steps between a summary's first and last may be raw. `steps` lists those that are not.
    SELECT process, true, unnest(steps, recursive := true), false, true
    FROM _folded SEMI JOIN lacking USING (process, window_ns)
)
SELECT owner AS process, by_step, first, last FROM _overlaps_of('_interval_parts');

CREATE MACRO _folded_intervals(service, version, host, rank, since_ns, until_ns) AS TABLE
WITH _folding AS MATERIALIZED (FROM _processes_where(service, version, host, rank, since_ns, until_ns))
FROM _folded_intervals_of('_folding', since_ns, until_ns);
