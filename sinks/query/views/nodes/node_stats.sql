-- One row per service, version, kind and name: the exact totals of a node, which is anything named
-- that has a duration. `node_stats_where(host := ..., rank := ..., since_ns := ..., until_ns := ...)`
-- gives the same columns for one host or rank, or for the windows of `node_windows` that overlap a
-- time range.
CREATE MACRO node_stats_where(
    host := NULL, since_ns := NULL, until_ns := NULL, rank := NULL
) AS TABLE
WITH chosen AS NOT MATERIALIZED (
    FROM _node_totals WHERE host IS NULL AND rank IS NULL AND coalesce(since_ns, until_ns) IS NULL
    UNION ALL BY NAME
    FROM _node_rollups(since_ns, until_ns) AS r
    WHERE NOT (host IS NULL AND rank IS NULL AND coalesce(since_ns, until_ns) IS NULL)
      AND _is(r.host, host) AND _is(r.rank, rank)
      AND _in_windows(r.window_ns, r.window_length_ns, since_ns, until_ns)
), buckets AS (
    SELECT service, version, kind, name, cell.bucket AS bucket, sum(cell.count)::BIGINT AS count
    FROM (SELECT service, version, kind, name, unnest(histogram) AS cell FROM chosen)
    GROUP BY ALL
), histograms AS (
    SELECT service, version, kind, name, list({'bucket': bucket, 'count': count}) AS histogram
    FROM buckets
    GROUP BY ALL
), totals AS (
    SELECT
        service, version, kind, name,
        _total(c.execution_count) AS execution_count,
        _total(c.total_time_ns) AS total_time_ns,
        min(c.min_time_ns) AS min_time_ns,
        max(c.max_time_ns) AS max_time_ns,
        _mean_ns(c.total_time_ns, c.execution_count) AS avg_time_ns,
        _total(c.self_time_ns) AS self_time_ns,
        _total(c.memory_allocated) AS memory_allocated,
        max(c.peak_memory) AS peak_memory,
        _total(c.cache_misses) AS cache_misses,
        sum(c.flops) AS flops,
        _score(c.total_time_ns, c.peak_memory, c.execution_count) AS performance_score,
        _total(c.error_count) AS error_count,
        any_value(c.short_name) AS short_name
    FROM chosen AS c
    GROUP BY service, version, kind, name
)
SELECT
    t.* EXCLUDE (short_name),
    _percentile_ns(histogram, execution_count, 50, min_time_ns, max_time_ns) AS p50_ns,
    _percentile_ns(histogram, execution_count, 90, min_time_ns, max_time_ns) AS p90_ns,
    _percentile_ns(histogram, execution_count, 99, min_time_ns, max_time_ns) AS p99_ns,
    short_name
FROM totals AS t
JOIN histograms AS h
  ON t.service IS NOT DISTINCT FROM h.service AND t.version IS NOT DISTINCT FROM h.version
 AND t.kind = h.kind AND t.name = h.name;

CREATE VIEW node_stats AS
SELECT
    service,
    version,
    -- A kind that has a duration: `range`, `gpu_range`, `kernel`, `memcpy`, `memset`, `runtime`,
    -- `compile`, or `span` from another source.
    kind,
    -- The node's name. All [whole graphs](reports.md#cuda-graphs) are one kernel.
    name,
    -- Times executed.
    execution_count,
    -- The time of all executions. A range that contains itself counts at each level.
    total_time_ns,
    -- The shortest execution.
    min_time_ns,
    -- The longest execution.
    max_time_ns,
    -- The mean, rounded down.
    avg_time_ns,
    -- The total of `spans.self_ns`.
    self_time_ns,
    -- The median, within 2%.
    p50_ns,
    -- The 90th percentile, within 2%.
    p90_ns,
    -- The 99th percentile, within 2%.
    p99_ns,
    -- Bytes allocated over all executions, nested ranges included. The driver's are not in it.
    memory_allocated,
    -- The most bytes allocated by one execution, freed or not. It is not the most in use at once.
    peak_memory,
    -- The sum; NULL if never measured.
    cache_misses,
    -- The sum; NULL if never measured.
    flops,
    -- 0.5 x total seconds + 0.3 x peak megabytes + 0.2 x executions.
    performance_score,
    -- Executions that ended in an error.
    error_count,
    short_name
FROM node_stats_where();
