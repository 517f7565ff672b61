-- One row per process, device, allocator and second in which its memory changed or was read. The
-- macro also takes `bucket_ns := ...`, for another length than a second.
CREATE MACRO memory_timeline_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL,
    bucket_ns := 1_000_000_000
) AS TABLE
WITH buckets AS (
    SELECT
        process, device, layer AS allocator,
        l.time_ns // bucket_ns * bucket_ns AS time_ns,
        arg_max(step, number) AS step,
        arg_max(used_bytes, number) AS live_bytes,
        max(greatest(used_bytes, new_high_bytes)) AS peak_bytes,
        arg_max(reserved_bytes, number) AS reserved_bytes
    FROM _memory_history(service, version, host, rank, since_ns, until_ns) AS l
    WHERE is_chosen AND (is_tracked OR is_anonymous OR gauge_bytes IS NOT NULL)
    GROUP BY 1, 2, 3, 4
)
SELECT labels.*, buckets.* EXCLUDE (process) REPLACE (
    greatest(
        peak_bytes, lag(live_bytes) OVER (PARTITION BY process, device, allocator ORDER BY time_ns)
    ) AS peak_bytes
)
FROM buckets JOIN _labels(service, version, rank) AS labels USING (process);

CREATE VIEW memory_timeline AS
SELECT
    service,
    version,
    host,
    rank,
    process,
    -- As in `memory_usage`.
    device,
    -- As in `memory_usage`.
    allocator,
    -- The second's start.
    time_ns,
    -- The process's step at the last change.
    step,
    -- The bytes in use at its end, and until the next row.
    live_bytes,
    -- The most in use at once within it.
    peak_bytes,
    -- The bytes that the allocator had taken from the driver, for readings and PyTorch's traces.
    reserved_bytes
FROM memory_timeline_where();
