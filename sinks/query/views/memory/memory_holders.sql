-- One row per process, device, allocator, path and name that had memory live at that layer's peak
-- or at the end. What no recorded allocation accounts for has a row with no path and no name, so
-- the rows add up to the figures of `memory_usage`.
CREATE MACRO _memory_holders_of(history_rows, service, version, host, rank, since_ns, until_ns) AS TABLE
WITH history AS MATERIALIZED (
    SELECT
        {'process': process, 'device': device, 'allocator': layer} AS pool,
        number, path, name, sign, change_bytes, is_tracked, is_chosen, used_bytes, new_high_bytes
    FROM query_table(history_rows)
), peaks AS (
    SELECT
        pool,
        arg_max(number, (used_bytes, -number)) AS peak_number,
        max(greatest(used_bytes, new_high_bytes)) AS peak_bytes,
        arg_max(used_bytes, number) AS live_bytes
    FROM history
    WHERE is_chosen
    GROUP BY pool
), tracked AS (
    SELECT
        pool, path, name,
        _total(if(number <= peak_number, change_bytes, 0)) AS at_peak_bytes,
        _total(if(number <= peak_number, sign, 0)) AS at_peak_count,
        _total(change_bytes) AS at_end_bytes,
        _total(sign) AS at_end_count
    FROM history JOIN peaks USING (pool)
    WHERE is_tracked
    GROUP BY pool, path, name
), holders AS (
    FROM tracked WHERE at_peak_count > 0 OR at_end_count > 0
    UNION ALL BY NAME
    FROM (
        SELECT
            pool,
            peak_bytes - coalesce(_total(tracked.at_peak_bytes), 0) AS at_peak_bytes,
            live_bytes - coalesce(_total(tracked.at_end_bytes), 0) AS at_end_bytes
        FROM peaks LEFT JOIN tracked USING (pool)
        GROUP BY pool, peak_bytes, live_bytes
    )
    WHERE at_peak_bytes != 0 OR at_end_bytes != 0
)
SELECT labels.*, pool.device AS device, pool.allocator AS allocator, holders.* EXCLUDE (pool)
FROM holders JOIN _labels(service, version, rank) AS labels ON labels.process = pool.process;

CREATE MACRO memory_holders_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
WITH _history AS (FROM _memory_history(service, version, host, rank, since_ns, until_ns))
FROM _memory_holders_of('_history', service, version, host, rank, since_ns, until_ns);

CREATE VIEW memory_holders AS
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
    -- The ranges that were open when the allocations were made.
    path,
    -- The allocations' name.
    name,
    -- Their bytes that were live at the peak. In the row with no name it is negative if frees were
    -- lost, and the other rows are then too high.
    at_peak_bytes,
    -- How many allocations that is.
    at_peak_count,
    -- Their bytes that were live at the end: at the process's death, or its latest event.
    at_end_bytes,
    -- How many allocations that is.
    at_end_count
FROM memory_holders_where();
