-- One row per process, device and step, with the figures of `gpu_timeline`, to which they add up. A
-- busy moment belongs to the step that launched the work that started last, and an idle one to the
-- step that launched the next. So a step has the gap before it, in which its input was loaded.
-- Steps that share a row of `steps` share one here, with the first's number.
CREATE MACRO gpu_steps_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
SELECT labels.*, totals.* EXCLUDE (process)
FROM _gpu_totals(true, service, version, host, rank, since_ns, until_ns) AS totals
JOIN _labels(service, version, rank) AS labels USING (process);

CREATE VIEW gpu_steps AS
SELECT
    service,
    version,
    host,
    rank,
    process,
    device,
    -- NULL for work launched outside any step, or whose launch was not seen.
    step,
    -- When the step's first kernel, copy or memset began.
    first_ns,
    -- All the time that belongs to the step.
    span_ns,
    busy_ns,
    idle_ns,
    compute_ns,
    comm_ns,
    exposed_comm_ns,
    memcpy_ns,
    exposed_memcpy_ns,
    idle_late_ns,
    idle_waiting_ns,
    idle_other_ns,
    -- The gap just before `first_ns`. It is part of `span_ns` and of `idle_ns`. After a folded
    -- interval it is NULL, and those two lack it.
    lead_in_ns,
    graph_ns,
    min_exposed_comm_ns
FROM gpu_steps_where();
