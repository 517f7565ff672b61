-- One row per process, device and allocator: the bytes in use at the peak and at the end. Each
-- allocator is a layer of its own, and one may lie inside another, so never add them up. Each
-- `memory_` view has a macro that filters first, as in `memory_usage_where(service := ...,
-- version := ..., host := ..., rank := ..., since_ns := ..., until_ns := ...)`. Labels choose whole
-- processes, and what was allocated before `since_ns` still counts while it is live.
CREATE MACRO _memory_changes(service, version, host, rank, since_ns, until_ns) AS TABLE
-- A row for each change of a layer. A free has the path and name of its allocation.
WITH chosen AS NOT MATERIALIZED (
    FROM _spans SEMI JOIN _processes_where(service, version, host, rank, since_ns, until_ns)
        USING (process)
    WHERE start_ns < coalesce(until_ns, getvariable('_too_large'))
), events AS (
    SELECT
        process, kind, address, in_use_bytes, step,
        start_ns AS time_ns,
        -- PyTorch's profiler writes 0 for an allocator that keeps no reserve.
        nullif(TRY_CAST(attributes->>'reserved_bytes' AS BIGINT), 0) AS reserved_bytes,
        coalesce(allocator, 'registered') AS layer,
        -- Events are sorted as in `allocations`.
        {'ns': if(allocator IS NULL, 0, start_ns), 'id': span_id} AS sort_key,
        {
            'device': if(allocator = 'driver' AND name IN ('Pinned', 'Pageable'), NULL, device),
            'path': path, 'name': name, 'bytes': bytes
        } AS block
    FROM chosen
    WHERE kind IN ('alloc', 'free')
), paired AS (
    SELECT
        *,
        CASE WHEN address IS NOT NULL THEN lag(if(kind = 'alloc', block, NULL)) OVER (
            PARTITION BY process, layer, address ORDER BY sort_key.ns, sort_key.id
        ) END AS ended
    FROM events
), changes AS (
    -- An allocation at a live address ends the one that was there, and makes two changes.
    SELECT
        process, layer, time_ns, step, sort_key, address, kind, in_use_bytes, reserved_bytes,
        unnest(CASE WHEN kind = 'free' THEN [-1] WHEN ended IS NULL THEN [1] ELSE [-1, 1] END) AS sign,
        block, ended
    FROM paired
), signed AS (
    SELECT
        process, layer, time_ns, step, sort_key, sign, reserved_bytes,
        if(sign < 0, coalesce(ended, block), block) AS changed,
        address IS NOT NULL AND (sign > 0 OR ended IS NOT NULL) AS is_tracked,
        address IS NULL AS is_anonymous,
        if(kind = 'alloc' AND sign < 0, NULL, in_use_bytes) AS gauge_bytes,
        if(is_tracked OR is_anonymous, sign * coalesce(changed['bytes'], 0), 0) AS change_bytes
    FROM changes
)
SELECT
    process, changed.device AS device, layer, time_ns, step, sort_key.ns AS order_ns,
    sort_key.id AS order_id, sign, changed.path AS path, changed.name AS name, change_bytes,
    is_tracked, is_anonymous, gauge_bytes, reserved_bytes, NULL::BIGINT AS high_bytes
FROM signed
UNION ALL BY NAME
SELECT
    process, device, allocator AS layer, time_ns, step, time_ns AS order_ns, 0 AS sign,
    0 AS change_bytes, false AS is_tracked, false AS is_anonymous, allocated_bytes AS gauge_bytes,
    reserved_bytes, peak_allocated_bytes AS high_bytes
FROM allocator_readings
SEMI JOIN _processes_where(service, version, host, rank, since_ns, until_ns) USING (process)
WHERE allocated_bytes IS NOT NULL AND time_ns < coalesce(until_ns, getvariable('_too_large'));

-- Numbers the changes, and gives each the bytes in use after it. That is the total that came with it
-- (`gauge_bytes`), or else the last such total plus the changes since.
CREATE MACRO _memory_history(service, version, host, rank, since_ns, until_ns) AS TABLE
WITH summed AS (
    SELECT
        *,
        row_number() OVER so_far AS number,
        sum(change_bytes) OVER so_far AS sum_bytes,
        sum(nullif(sign, 0)) OVER so_far AS block_count,
        coalesce(lead(time_ns) OVER so_far > since_ns, true) AS is_chosen,
        -- The allocator's own peak dates from this reading only if it differs from the last.
        if(high_bytes = lag(high_bytes) OVER so_far OR time_ns < since_ns, NULL, high_bytes)
            AS new_high_bytes
    FROM _memory_changes(service, version, host, rank, since_ns, until_ns)
    WINDOW so_far AS (
        PARTITION BY process, device, layer ORDER BY order_ns, order_id, sign
        ROWS UNBOUNDED PRECEDING
    )
)
SELECT
    * EXCLUDE (order_ns, order_id, high_bytes) REPLACE (greatest(time_ns, since_ns) AS time_ns),
    -- With no gauge, frees of more than was allocated show how much was there before.
    TRY_CAST(sum_bytes + coalesce(
        last_value(gauge_bytes - sum_bytes IGNORE NULLS) OVER (
            PARTITION BY process, device, layer ORDER BY number ROWS UNBOUNDED PRECEDING
        ),
        -least(min(sum_bytes) OVER (PARTITION BY process, device, layer), 0)
    ) AS BIGINT) AS used_bytes
FROM summed;

CREATE MACRO _memory_usage_of(history_rows, service, version, host, rank, since_ns, until_ns) AS TABLE
WITH layers AS (
    SELECT
        process, device, layer AS allocator,
        arg_max(used_bytes, number) AS live_bytes,
        max(greatest(used_bytes, new_high_bytes)) AS peak_bytes,
        arg_max(time_ns, (greatest(used_bytes, new_high_bytes), -number)) AS peak_ns,
        max(reserved_bytes) AS peak_reserved_bytes,
        CASE WHEN bool_or(sign = 0) THEN 'readings'
             WHEN bool_or(gauge_bytes IS NULL AND (sign > 0 OR NOT is_tracked)) THEN 'events'
             ELSE 'gauge' END AS basis,
        CASE WHEN bool_or(is_tracked) AND NOT bool_or(is_anonymous)
             THEN TRY_CAST(arg_max(used_bytes - sum_bytes, number) AS BIGINT) END AS untracked_bytes,
        count(*) FILTER (sign < 0 AND NOT is_tracked) AS unmatched_frees,
        bool_or(sign > 0 OR change_bytes != 0 OR gauge_bytes IS NOT NULL) AS is_known
    FROM query_table(history_rows)
    WHERE is_chosen
    GROUP BY process, device, layer
)
SELECT labels.*, layers.* EXCLUDE (process, is_known) REPLACE (
    if(is_known, live_bytes, NULL) AS live_bytes,
    if(is_known, peak_bytes, NULL) AS peak_bytes,
    if(is_known, peak_ns, NULL) AS peak_ns
), ended
FROM layers
JOIN _labels(service, version, rank) AS labels USING (process)
JOIN (SELECT process, ended FROM _processes) USING (process);

CREATE MACRO memory_usage_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
WITH _history AS (FROM _memory_history(service, version, host, rank, since_ns, until_ns))
FROM _memory_usage_of('_history', service, version, host, rank, since_ns, until_ns);

CREATE VIEW memory_usage AS
SELECT
    service,
    version,
    host,
    rank,
    process,
    -- The device's number; NULL for host memory, the driver's pinned memory included.
    device,
    -- `registered` for what the program, CuPy's pool or an imported trace gave; `driver` for what
    -- CUPTI reported; `torch` for the readings of PyTorch's allocator.
    allocator,
    -- The bytes in use at the end. NULL, like the peak, if only unmatched frees were seen.
    live_bytes,
    -- The most in use at once.
    peak_bytes,
    -- When that was first reached. For readings, when it was first read.
    peak_ns,
    -- The most that the allocator had taken from the driver, for readings and PyTorch's traces.
    peak_reserved_bytes,
    -- `gauge` if the events came with the total in use, so that a lost one skews nothing;
    -- `events` if allocations and frees had to be added up; or `readings`.
    basis,
    -- `live_bytes` less the recorded allocations that are live: memory from before the recording,
    -- or whose events were lost. NULL without addresses.
    untracked_bytes,
    -- Frees that match no recorded allocation. Without addresses, that is all of them.
    unmatched_frees,
    ended
FROM memory_usage_where();
