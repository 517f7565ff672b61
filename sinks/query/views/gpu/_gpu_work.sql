-- The kernels, copies and memsets that the GPU's views are made from, and what folding leaves out.

-- No work that began before this reaches `since_ns`. It is NULL if no process is chosen. Either way,
-- a filter on it skips files, which the join with those processes does not.
CREATE MACRO _first_work_ns(chosen, since_ns) AS (
    SELECT any_value(TRY_CAST(greatest(since_ns::HUGEINT - longest_ns - 600_000_000_000, -getvariable('_too_large')) AS BIGINT))
    FROM query_table(chosen), (
        SELECT coalesce(max(max_time_ns), 0) AS longest_ns FROM _node_totals WHERE since_ns IS NOT NULL AND _is_gpu_work(kind)
    )
);

CREATE MACRO _gpu_work(chosen, service, version, host, rank, since_ns, until_ns) AS TABLE
SELECT
    process_number, device, step, correlation_id,
    greatest(start_ns, since_ns) AS from_ns,
    least(start_ns + duration_ns, until_ns) AS to_ns,
    kind = 'memcpy' AS copies,
    kind = 'kernel' AND _communicates(name) AS communicates,
    _is_whole_graph(kind, name) AS is_graph,
    folded IS TRUE AS is_summed
FROM _spans AS s JOIN query_table(chosen) USING (process)
WHERE _is_gpu_work(kind) AND duration_ns IS NOT NULL
  AND _is(s.service, service) AND _is(s.version, version)
  AND _is(s.host, host) AND _is(s.rank, rank)
  AND start_ns >= _first_work_ns(chosen, since_ns) AND (since_ns IS NULL OR start_ns + duration_ns > since_ns)
  AND (until_ns IS NULL OR start_ns < until_ns);

CREATE MACRO _partly_folded_gpu_work(chosen, service, version, host, rank, since_ns, until_ns) AS TABLE
-- The raw work of the processes that have folded executions. `raw_period` is the same for work with
-- no folded step between, and `clear_ns` is the end of the last folded time.
WITH _partly_folded AS MATERIALIZED (
    SELECT
        process, process AS process_number,
        min(start_ns) FILTER (first_step IS NOT NULL) AS steps_from_ns, max(end_ns) AS last_ns
    FROM _summaries_of(chosen, since_ns, until_ns)
    WHERE is_lacking
    GROUP BY process
), _owners AS MATERIALIZED (
    -- DuckDB knows this to be small, so it reads no span if it is empty.
    SELECT process, process AS process_number FROM query_table(chosen) WHERE process IN (SELECT process FROM _partly_folded)
), folded_intervals AS MATERIALIZED (
    FROM _folded_intervals_of(chosen, since_ns, until_ns)
    UNION ALL
    -- Summaries come up to a second after the raw work that follows them.
    SELECT process, false, last_ns + 1, getvariable('_too_large')
    FROM _partly_folded JOIN _processes USING (process)
    WHERE ended IS NULL AND last_ns > last_seen_ns - 3_000_000_000
)
SELECT
    t.process, w.* EXCLUDE (process_number),
    coalesce(w.step <= steps.last, false) OR coalesce(from_ns <= times.last, false) AS is_left_out,
    if(w.step IS NULL AND from_ns > steps_from_ns, NULL, coalesce(steps.last, -1)) AS raw_period,
    times.last AS clear_ns
FROM _gpu_work('_owners', service, version, host, rank, since_ns, until_ns) AS w
JOIN _partly_folded AS t USING (process_number)
ASOF LEFT JOIN (FROM folded_intervals WHERE by_step) AS steps
  ON t.process = steps.process AND w.step >= steps.first
ASOF LEFT JOIN (FROM folded_intervals WHERE NOT by_step) AS times
  ON t.process = times.process AND w.from_ns >= times.first;

CREATE MACRO _whole_gpu_work(chosen, service, version, host, rank, since_ns, until_ns) AS TABLE
-- That work, without the steps and times that were folded. The gap before work that `follows_folded`
-- is not known to be idle.
SELECT
    * EXCLUDE (is_left_out, raw_period, clear_ns),
    coalesce(lag(raw_period, 1, -1) OVER earlier != raw_period, true)
        OR coalesce(clear_ns >= coalesce(max(to_ns) OVER earlier, 0), false) AS follows_folded
FROM _partly_folded_gpu_work(chosen, service, version, host, rank, since_ns, until_ns)
WHERE NOT is_left_out
WINDOW earlier AS (
    PARTITION BY process, device ORDER BY from_ns, correlation_id
    ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
);

CREATE MACRO _all_gpu_time(chosen, service, version, host, rank, since_ns, until_ns) AS TABLE
-- For the processes that have folded executions, this gives the time from their first work to their
-- last, and the sum of the work that was left out.
SELECT
    process, device, max(to_ns) - min(from_ns) AS all_ns,
    greatest(_total(work_ns), 0) AS folded_work_ns
FROM (
    SELECT
        process, device, from_ns, to_ns, true AS counts,
        (to_ns - from_ns) * (is_left_out::INTEGER - is_summed::INTEGER) AS work_ns
    FROM _partly_folded_gpu_work(chosen, service, version, host, rank, since_ns, until_ns)
    UNION ALL
    SELECT
        process, device, greatest(start_ns, since_ns) AS from_ns, least(end_ns, until_ns) AS to_ns,
        is_lacking, total_time_ns::HUGEINT * (to_ns - from_ns) // greatest(end_ns - start_ns, 1)
    FROM _summaries_of(chosen, since_ns, until_ns)
    WHERE _is_gpu_work(kind)
)
GROUP BY process, device
HAVING bool_or(counts);
