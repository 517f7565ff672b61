-- One row per capture, process and step: how long the step took, and in what. A step lasts from its
-- boundary to the next or, with no step records, from its first event to the next step's first.
-- `capture_steps_of(id)` works out one capture's alone.
CREATE MACRO _capture_steps(id, detailed) AS TABLE
-- Ranges take the most memory, so `detailed` can list the only steps that are to have them. Those
-- are then the stepping thread's alone, if that is known.
WITH accepted AS MATERIALIZED (
    SELECT
        c.capture_id AS capture, process, start_ns AS since_ns, end_ns AS until_ns,
        stepping_thread_id,
        mechanism = 'api' OR (options->>'use_kernel_profiler') = 'true' AS keeps_gpu_work
    FROM captures AS c
    WHERE _is(c.capture_id, id) AND status NOT IN ('busy', 'refused', 'rate_limited')
), stepped AS NOT MATERIALIZED (
    SELECT
        s.capture_id AS own_capture,
        process, thread_id, step, kind, path, start_ns, duration_ns, self_ns, unfinished
    FROM _spans AS s
    -- GPU work and the profilers' own events have a step too, but may lie outside its time.
    WHERE kind IN ('range', 'runtime', 'marker', 'message') AND step IS NOT NULL
), events AS NOT MATERIALIZED (
    -- A capture has the events with its id and the others of its time, as in capture_spans().
    SELECT capture, s.* FROM stepped AS s JOIN accepted AS t
        ON s.process = t.process AND own_capture = capture
    UNION ALL
    SELECT capture, s.* FROM stepped AS s JOIN accepted AS t
        ON s.process = t.process AND start_ns BETWEEN since_ns AND until_ns
    WHERE own_capture IS DISTINCT FROM capture
), recorded AS (
    -- A record of several steps tells only when the first began.
    SELECT
        capture, s.process, step, start_ns >= since_ns AS has_boundary,
        greatest(start_ns, since_ns) AS from_ns,
        if(step_count > 1, start_ns, least(start_ns + duration_ns, until_ns)) AS to_ns
    FROM _steps AS s JOIN accepted AS t ON s.process = t.process
    WHERE step IS NOT NULL AND duration_ns IS NOT NULL AND from_ns <= to_ns
), signs AS (
    SELECT capture, process, step, false AS has_boundary, start_ns AS from_ns, start_ns AS to_ns
    FROM events
    UNION ALL
    FROM recorded
), seen AS (
    SELECT
        capture, process, step,
        min(from_ns) AS first_ns,
        max(to_ns) AS last_ns,
        bool_or(has_boundary) OR coalesce(lag(step::HUGEINT) OVER in_order + 1 = step, false) AS began,
        if(lead(step::HUGEINT) OVER in_order - 1 = step, lead(first_ns) OVER in_order, NULL) AS next_ns,
        lead(first_ns, 2) OVER in_order AS after_next_ns
    FROM signs
    GROUP BY capture, process, step
    WINDOW in_order AS (PARTITION BY capture, process ORDER BY min(from_ns), step)
), steps AS MATERIALIZED (
    SELECT
        *,
        coalesce(bool_or(last_ns > after_next_ns) OVER (PARTITION BY capture, process), false)
            AS numbers_recur,
        began AND next_ns IS NOT NULL AND NOT numbers_recur AS whole
    FROM seen
), unfolded AS (
    -- These are the whole steps whose GPU work is all in `spans`.
    FROM steps AS s JOIN accepted USING (capture, process)
    WHERE whole AND (keeps_gpu_work OR NOT EXISTS (
        FROM _folded AS f
        WHERE f.process = s.process AND _is_gpu_work(f.kind)
          AND s.step BETWEEN f.first_step AND f.last_step
    ))
), paths AS (
    SELECT
        capture, process, step, path,
        count(*) AS executions, _total(duration_ns) AS total_ns, _total(self_ns) AS own_ns
    FROM events JOIN steps USING (capture, process, step) JOIN accepted USING (capture, process)
    WHERE kind = 'range' AND unfinished IS NOT TRUE
      AND (detailed IS NULL OR step IN detailed AND _is(thread_id, stepping_thread_id))
      AND (numbers_recur OR coalesce(start_ns + duration_ns <= after_next_ns, true))
    GROUP BY capture, process, step, path
), ranges AS (
    SELECT
        capture, process, step,
        list(
            {'path': path, 'count': executions, 'total_ns': total_ns, 'self_ns': own_ns}
            ORDER BY own_ns DESC, path
        ) AS ranges
    FROM paths
    GROUP BY capture, process, step
), gpu AS (
    SELECT
        capture, process, step,
        _total(greatest(compute_ns, comm_ns, memcpy_ns, graph_ns)) AS gpu_busy_ns,
        _total(idle_ns) AS gpu_idle_ns,
        _total(compute_ns) AS gpu_compute_ns,
        _exposed_comm_ns(comm_ns, compute_ns, graph_ns) AS gpu_exposed_comm_ns,
        _total(memcpy_ns) AS gpu_memcpy_ns,
        _total(graph_ns) AS gpu_graph_ns
    FROM _gpu_slices(
        NULL, NULL, NULL, NULL,
        (SELECT min(first_ns) FROM steps), (SELECT max(last_ns) FROM steps) + 60_000_000_000
    )
    JOIN unfolded USING (process, step)
    WHERE coalesce(launch_ns, from_ns) >= first_ns AND coalesce(launch_ns <= next_ns, true)
    GROUP BY capture, process, step
)
SELECT
    capture AS capture_id, service, version, host, pid, rank, process, step,
    first_ns AS start_ns,
    whole,
    if(whole, next_ns - first_ns, NULL) AS step_ns,
    if(numbers_recur, NULL, coalesce(next_ns, last_ns) - first_ns) AS seen_ns,
    coalesce(ranges, []) AS ranges,
    gpu.* EXCLUDE (capture, process, step)
FROM steps
LEFT JOIN ranges USING (capture, process, step)
LEFT JOIN gpu USING (capture, process, step)
LEFT JOIN _processes USING (process);

CREATE MACRO capture_steps_of(id) AS TABLE FROM _capture_steps(id, NULL::BIGINT[]);

CREATE VIEW capture_steps AS
SELECT
    capture_id,
    service,
    version,
    host,
    pid,
    rank,
    process,
    -- The step's number.
    step,
    -- When it began, or the capture did if that was later.
    start_ns,
    -- Whether the capture saw it begin, and saw the next number begin.
    -- No step is whole if the process counted the same numbers again in the capture.
    whole,
    -- The step's time; NULL if it is partial.
    step_ns,
    -- The same, and for a partial step the least that it can have taken.
    seen_ns,
    -- The ranges that began in it, on any thread, with the most self time first: `path`, `count`,
    -- `total_ns` and `self_ns`. One that outlasts the next step too, as an epoch does, is left out.
    ranges,
    -- `busy_ns` of `gpu_steps`, added up over the process's devices. This and the next five are NULL
    -- for a partial step, and for one whose work on a GPU was folded, or that had none.
    gpu_busy_ns,
    -- The same for `idle_ns`.
    gpu_idle_ns,
    -- For `compute_ns`.
    gpu_compute_ns,
    -- For `exposed_comm_ns`. It is also NULL if `gpu_graph_ns` is over 0.
    gpu_exposed_comm_ns,
    -- For `memcpy_ns`.
    gpu_memcpy_ns,
    -- For `graph_ns`.
    gpu_graph_ns
FROM capture_steps_of(NULL::VARCHAR);
