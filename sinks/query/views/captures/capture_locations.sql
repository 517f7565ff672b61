-- One row per capture, process and line of the program's own code: how much of the stepping thread's
-- wall time went there, whether it ran or waited. If no process of the capture counts steps, it is
-- each one's main thread. `capture_locations_of(id)` works out one capture's alone.
CREATE VIEW _stepping_threads AS
SELECT
    capture_id, process, coalesce(stepping_thread_id, pid) AS thread_id,
    start_ns AS since_ns, end_ns AS until_ns
FROM captures
WHERE status NOT IN ('busy', 'refused', 'rate_limited')
QUALIFY stepping_thread_id IS NOT NULL OR count(stepping_thread_id) OVER (PARTITION BY capture_id) = 0;

CREATE VIEW _stepping_samples AS
-- A sampler with much to do looks more rarely than each 10 ms, so a row lasts until the next one.
-- A gap of over 100 ms a sample is time in which the thread ran no Python, or the process was stopped.
SELECT
    capture_id, process, s.thread_id, functions, files, lines, state, samples, time_ns AS start_ns,
    least(
        coalesce(
            lead(time_ns) OVER (PARTITION BY capture_id, process ORDER BY time_ns) - time_ns,
            samples * 10_000_000
        ),
        samples * 100_000_000
    ) AS wall_ns
FROM stack_samples AS s
SEMI JOIN _stepping_threads USING (capture_id, process, thread_id);

CREATE MACRO _capture_stacks(id) AS TABLE
-- A process that the sampler did not run in has the samples of its overdue steps instead. Those have
-- a `step`, and lie within it.
WITH sampled AS MATERIALIZED (
    FROM _stepping_samples WHERE _is(capture_id, id)
), unsampled AS MATERIALIZED (
    FROM _stepping_threads ANTI JOIN sampled USING (capture_id, process) WHERE _is(capture_id, id)
), located AS (
    SELECT files, _own_frame(files, []::VARCHAR[]) AS position
    FROM (SELECT DISTINCT files FROM sampled)
)
SELECT
    capture_id, process, NULL::BIGINT AS step, start_ns, wall_ns, samples, state,
    functions[-1] AS function,
    _frame_text(functions[position], files[position], lines[position]) AS location
FROM sampled JOIN located USING (files)
UNION ALL
SELECT capture_id, process, step, start_ns, time_ns, samples, NULL, function, location
FROM step_stacks_where(
    since_ns := (SELECT min(since_ns) FROM unsampled)
) JOIN unsampled USING (process)
WHERE is_late AND start_ns BETWEEN since_ns AND coalesce(until_ns, start_ns);

CREATE MACRO capture_locations_of(id) AS TABLE
WITH functions AS (
    SELECT
        capture_id, process, location, function, step IS NOT NULL AS only_overdue,
        sum(wall_ns) AS function_ns,
        sum(CASE state WHEN 'waiting' THEN wall_ns WHEN 'running' THEN 0 END) AS function_waiting_ns
    FROM _capture_stacks(id)
    GROUP BY ALL
), locations AS (
    SELECT
        capture_id, process, location, only_overdue,
        first(function ORDER BY function_ns DESC, function) AS function,
        _total(function_ns) AS wall_ns,
        _total(function_waiting_ns) AS waiting_ns
    FROM functions
    GROUP BY capture_id, process, location, only_overdue
)
SELECT
    capture_id, service, version, host, pid, rank, process, location, function, wall_ns,
    wall_ns / nullif(sum(wall_ns) OVER (PARTITION BY capture_id, process), 0) AS share,
    waiting_ns, only_overdue
FROM locations LEFT JOIN _processes USING (process);

CREATE VIEW capture_locations AS
SELECT
    capture_id,
    service,
    version,
    host,
    pid,
    rank,
    process,
    -- The innermost frame of the program's own code, as in `step_stacks`.
    location,
    -- The innermost function that had the most of this time, which may be a library's.
    function,
    -- The wall time there and in what it called, by the samples.
    wall_ns,
    -- That as a share, from 0 to 1, of the process's rows.
    share,
    -- The part of `wall_ns` in which the thread waited, as for I/O or the GIL. NULL if `only_overdue`.
    waiting_ns,
    -- True if the capture had no sampler, as a triggered one has none. The times are then those of
    -- `step_stacks`, for which steps were overdue.
    only_overdue
FROM capture_locations_of(NULL::VARCHAR);
