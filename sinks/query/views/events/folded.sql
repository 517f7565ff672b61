-- One row per summary: executions of a node that came past the event budget or while the spool was
-- filling, and are not in `spans`.
-- The statistics count them as they do any other. A summary covers about a second.
CREATE VIEW folded AS
SELECT
    service,
    version,
    host,
    pid,
    rank,
    process,
    device,
    kind,
    name,
    path,
    -- When the first of them began.
    start_ns,
    -- When the last ended.
    end_ns,
    -- The least of their steps.
    first_step,
    -- The greatest. Steps in between may be raw.
    last_step,
    execution_count,
    nullif(total_time_ns, getvariable('_too_large')) AS total_time_ns,
    min_time_ns,
    max_time_ns,
    nullif(self_time_ns, getvariable('_too_large')) AS self_time_ns,
    nullif(memory_allocated, getvariable('_too_large')) AS memory_allocated,
    peak_memory,
    nullif(cache_misses, getvariable('_too_large')) AS cache_misses,
    flops,
    error_count,
    short_name
FROM _folded;
