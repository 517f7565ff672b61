-- One row per process and [step](steps.md), which runs from one step boundary to the next, so a
-- process's last step has no row. A process with no steps has a row for each window of about 10
-- seconds instead. The rows are made before anything is folded, and are kept with the totals. A row
-- stands for several steps if `step_count` is over 1: then its times are their sums.
-- `steps_where(...)` takes the arguments of `gpu_timeline_where`, and gives the rows that overlap them.
CREATE MACRO _recorded_steps(service, version, host, rank, since_ns, until_ns) AS TABLE
WITH on_host AS (
    FROM _steps AS s
    WHERE duration_ns IS NOT NULL
      AND _is(s.service, service) AND _is(s.version, version)
      AND _is(s.host, host) AND _is(s.rank, rank)
      AND _in_time(start_ns, start_ns + duration_ns, since_ns, until_ns)
      AND (since_ns IS NULL OR start_ns >= _first_record_ns(since_ns))
      AND (step_count > 0 OR process NOT IN (SELECT DISTINCT process FROM _step_minutes WHERE step IS NOT NULL))
), _running AS MATERIALIZED (
    SELECT process, max(start_ns) AS last_row_ns
    FROM _step_minutes SEMI JOIN (FROM _processes WHERE coalesce(ended, 'lost') = 'lost') USING (process)
    WHERE first_ns IS NOT NULL
    GROUP BY process
), unsettled AS (
    -- The GPU's work is reported late, so the newest record that has any may get more.
    SELECT process, max(start_ns) AS from_ns
    FROM _steps SEMI JOIN _running USING (process)
    WHERE first_ns IS NOT NULL AND start_ns >= (SELECT min(last_row_ns) FROM _running)
    GROUP BY process
), on_devices AS (
    SELECT
        process, start_ns,
        _total(busy_ns) AS gpu_busy_ns,
        _idle_ns(idle_late_ns, idle_waiting_ns, idle_other_ns) AS gpu_idle_ns,
        _amount(graph_ns) AS gpu_graph_ns,
        _seen_comm_ns(_amount(comm_ns), gpu_graph_ns) AS gpu_comm_ns,
        if(gpu_graph_ns > 0, NULL, _amount(min_exposed_comm_ns)) AS gpu_exposed_comm_ns,
        greatest(bit_count(bit_or(_device_bit(device))), 1) AS device_count
    FROM _steps SEMI JOIN on_host USING (process, start_ns) LEFT JOIN unsettled USING (process)
    WHERE duration_ns IS NULL AND coalesce(start_ns < from_ns, true)
      AND (since_ns IS NULL OR start_ns >= _first_record_ns(since_ns))
    GROUP BY process, start_ns
    HAVING count(lacks_work) = 0 AND gpu_busy_ns >= 0
)
SELECT
    on_host.service, on_host.version, on_host.host, on_host.rank, process, step, start_ns, duration_ns,
    data_ns, forward_ns, backward_ns, optimizer_ns, checkpoint_ns, evaluation_ns, gc_ns, compile_ns,
    other_ns, rank_wait_ns,
    data_wait_ns, forward_wait_ns, backward_wait_ns, optimizer_wait_ns, checkpoint_wait_ns, evaluation_wait_ns,
    cpu_ns, run_queue_ns, throttled_ns, rss_bytes, step_count,
    if(step_count = 1, step, last_step) AS last_step,
    if(step_count = 1, duration_ns, max_duration_ns) AS max_duration_ns,
    on_devices.* EXCLUDE (process, start_ns)
FROM on_host LEFT JOIN on_devices USING (process, start_ns);

CREATE MACRO steps_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
SELECT
    s.service, s.version, run, s.host, s.rank, process, step, start_ns, duration_ns,
    data_ns, forward_ns, backward_ns, optimizer_ns, checkpoint_ns, evaluation_ns, gc_ns, compile_ns,
    other_ns,
    CASE
        WHEN gpu_graph_ns > 0 THEN NULL
        WHEN gpu_comm_ns > 0 OR s.rank_wait_ns IS NOT NULL AND gpu_busy_ns IS NOT NULL
        THEN _wait_beside_gpu_ns(s.rank_wait_ns, gpu_exposed_comm_ns // device_count, gpu_idle_ns // device_count)
        ELSE s.rank_wait_ns
    END AS rank_wait_ns,
    gpu_busy_ns, gpu_idle_ns, gpu_comm_ns, gpu_exposed_comm_ns, gpu_graph_ns,
    cpu_ns, run_queue_ns, throttled_ns, rss_bytes, step_count, last_step, max_duration_ns,
    s.rank_wait_ns AS host_wait_ns,
    if(host_wait_ns IS NULL, NULL, coalesce(data_wait_ns, 0)) AS data_wait_ns,
    if(host_wait_ns IS NULL, NULL, coalesce(forward_wait_ns, 0)) AS forward_wait_ns,
    if(host_wait_ns IS NULL, NULL, coalesce(backward_wait_ns, 0)) AS backward_wait_ns,
    if(host_wait_ns IS NULL, NULL, coalesce(optimizer_wait_ns, 0)) AS optimizer_wait_ns,
    if(host_wait_ns IS NULL, NULL, coalesce(checkpoint_wait_ns, 0)) AS checkpoint_wait_ns,
    if(host_wait_ns IS NULL, NULL, coalesce(evaluation_wait_ns, 0)) AS evaluation_wait_ns
FROM (
    FROM _recorded_steps(service, version, host, rank, since_ns, until_ns)
    UNION ALL BY NAME
    FROM _raw_steps(service, version, host, rank, since_ns, until_ns)
) AS s
LEFT JOIN (SELECT process, run FROM _run_members) USING (process);

CREATE VIEW steps AS
SELECT
    service,
    version,
    run,
    host,
    rank,
    process,
    -- The step's number, or the first of several. NULL for a window.
    step,
    -- When it began.
    start_ns,
    -- Its wall time. The nine phases that follow add up to it. They are NULL if the recorder dropped
    -- events at about that time, and in an import that never names the phase.
    duration_ns,
    -- The time in which `data` was the innermost phase on the thread that ended the step.
    data_ns,
    -- The same for `forward`.
    forward_ns,
    -- For `backward`.
    backward_ns,
    -- For `optimizer`.
    optimizer_ns,
    -- For `checkpoint`.
    checkpoint_ns,
    -- For `evaluation`.
    evaluation_ns,
    -- For `gc`, Python's garbage collection.
    gc_ns,
    -- For compiles.
    compile_ns,
    -- The rest of `duration_ns`.
    other_ns,
    -- The time spent [waiting for other ranks](steps.md#waiting-for-other-ranks), which is part of the
    -- phases. On a GPU it is the exposed communication. NULL if nothing showed a wait.
    rank_wait_ns,
    -- `busy_ns` of `gpu_steps`, added up over the process's devices: the work that the step launched,
    -- whenever it ran, and any that began in it and whose launch was not seen.
    -- This and the next four are NULL if no work was seen, or some may be missing.
    gpu_busy_ns,
    -- The same for `idle_ns`.
    gpu_idle_ns,
    -- For `comm_ns`.
    gpu_comm_ns,
    -- For `exposed_comm_ns`. It is also NULL if `gpu_graph_ns` is over 0.
    gpu_exposed_comm_ns,
    -- For `graph_ns`.
    gpu_graph_ns,
    -- The CPU time of all the process's threads. This and the next three are read about four times a
    -- second, so shorter steps share a reading. They are NULL in an import.
    cpu_ns,
    -- The time in which the stepping thread was ready to run, and waited for a CPU.
    run_queue_ns,
    -- The time for which the cgroup's CPU quota held its processes back, added up over the CPUs.
    throttled_ns,
    -- The process's resident memory at the step's end; of several steps, the most.
    rss_bytes,
    -- How many steps the row stands for: usually 1, and 0 for a window.
    step_count,
    -- The number of the last of them.
    last_step,
    -- The wall time of the slowest of them. This and `last_step` are NULL if boundaries were dropped.
    max_duration_ns,
    -- The time in which the stepping thread was in a range that is a wait for other ranks. With no
    -- GPU, it is `rank_wait_ns`.
    host_wait_ns,
    -- The part of that which was in `data`.
    data_wait_ns,
    -- In `forward`.
    forward_wait_ns,
    -- In `backward`.
    backward_wait_ns,
    -- In `optimizer`.
    optimizer_wait_ns,
    -- In `checkpoint`.
    checkpoint_wait_ns,
    -- In `evaluation`.
    evaluation_wait_ns
FROM steps_where();
