-- One row per process and device: how the GPU's time was spent. Work on several streams at once
-- counts once. A kernel communicates if it is NCCL's or RCCL's, or is named for a collective.
CREATE VIEW gpu_timeline AS
WITH work AS NOT MATERIALIZED (
    SELECT
        process, device, start_ns, duration_ns,
        (kind = 'memcpy')::INTEGER AS copies,
        (kind = 'kernel' AND _communicates(name))::INTEGER AS communicates,
        1 - copies - communicates AS computes
    FROM _spans
    WHERE kind IN ('kernel', 'memcpy', 'memset') AND duration_ns IS NOT NULL
), edges AS (
    SELECT process, device, start_ns AS at_ns, copies, communicates, computes FROM work
    UNION ALL
    SELECT process, device, start_ns + duration_ns, -copies, -communicates, -computes FROM work
), stretches AS (
    SELECT
        process, device, at_ns,
        coalesce(lead(at_ns) OVER so_far - at_ns, 0) AS ns,
        sum(copies) OVER so_far > 0 AS copying,
        sum(communicates) OVER so_far > 0 AS communicating,
        sum(computes) OVER so_far > 0 AS computing
    FROM edges
    WINDOW so_far AS (PARTITION BY process, device ORDER BY at_ns ROWS UNBOUNDED PRECEDING)
), totals AS (
    SELECT
        process, device,
        min(at_ns) AS first_ns,
        _total(ns) AS span_ns,
        _total(ns * (copying OR communicating OR computing)::INTEGER) AS busy_ns,
        _total(ns * computing::INTEGER) AS compute_ns,
        _total(ns * communicating::INTEGER) AS comm_ns,
        _total(ns * (communicating AND NOT computing)::INTEGER) AS exposed_comm_ns,
        _total(ns * copying::INTEGER) AS memcpy_ns
    FROM stretches
    GROUP BY process, device
)
SELECT
    service,
    version,
    host,
    rank,
    process,
    device,
    -- When the first kernel, copy or memset began.
    first_ns,
    -- From then until the last one ended.
    span_ns,
    -- The time in which any of them ran.
    busy_ns,
    -- The rest of the span. Work that is in `losses` makes it too high.
    span_ns - busy_ns AS idle_ns,
    -- The time in which a memset, or a kernel that does not communicate, ran.
    compute_ns,
    -- The time in which a kernel that communicates ran.
    comm_ns,
    -- The part of that with no compute beside it.
    exposed_comm_ns,
    -- The time in which a copy ran.
    memcpy_ns
FROM totals
LEFT JOIN processes USING (process);
