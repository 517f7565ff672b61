-- Whether a range with this name is a wait for other ranks, as in native/recorder/steps/waits.h.
CREATE MACRO _names_a_wait(name) AS name = 'rank_wait' OR strlen(name) <= 64 AND NOT contains(name, ':') AND (
    regexp_matches(name, '(?i)^[-_. ]*(all[-_. ]*(reduce|gatherv?|to[-_. ]*allv?)|reduce[-_. ]*scatter|barrier)([-_. ]|$)')
    OR regexp_matches(name, '(?i)(^|[-_. ])(all[-_. ]*(reduce|gatherv?|to[-_. ]*allv?)|reduce[-_. ]*scatter|barrier)[-_. ]*$')
    OR regexp_matches(name, '(?i)send|recv')
        AND regexp_full_match(name, '(?i)[-_. ]*((send|recv|sendrecv|forward|backward|fwd|bwd|next|prev|mpi)([-_. ]+|$))+')
);

-- The steps of processes that have no step records, as far as their raw spans tell: those of the
-- first release, of other senders, and of an export that was imported again. A step lasts from its
-- first event to the next step's first.
CREATE MACRO _raw_steps(service, version, host, rank, since_ns, until_ns) AS TABLE
WITH _unrecorded AS MATERIALIZED (
    FROM _processes_where(service, version, host, rank, since_ns, until_ns)
    ANTI JOIN _processes_with_records() USING (process)
), _step_events AS NOT MATERIALIZED (
    FROM _spans SEMI JOIN _unrecorded USING (process)
    WHERE step IS NOT NULL AND kind IN ('range', 'runtime', 'marker', 'message')
), folded_steps AS (
    SELECT process, min(first_step) AS first, max(last_step) AS last
    FROM _folded SEMI JOIN _unrecorded USING (process)
    GROUP BY process, window_ns
), seen AS (
    SELECT
        process, step,
        arg_min_null(
            struct_pack(e.service, e.version, e.host, e.rank, thread_id, is_boundary := kind = 'marker' AND name = 'step'),
            start_ns
        ) AS opening,
        min(start_ns) AS first_ns,
        max(start_ns) AS last_ns,
        max(duration_ns) FILTER (name = 'ProfilerStep' AND NOT unfinished) AS traced_ns
    FROM _step_events AS e
    GROUP BY process, step
), judged AS (
    SELECT *, opening.is_boundary OR NOT is_folded AS has_start
    FROM (
        SELECT *, EXISTS (FROM folded_steps AS f WHERE f.process = s.process AND step BETWEEN first AND last) AS is_folded
        FROM seen AS s
    )
), timed AS MATERIALIZED (
    SELECT
        process, step, opening, is_folded, traced_ns, first_ns AS start_ns,
        coalesce(traced_ns, lead(first_ns) OVER in_order - first_ns) AS duration_ns
    FROM judged
    WINDOW in_order AS (PARTITION BY process ORDER BY first_ns, step)
    -- A number that the process counted again has events long after its first.
    QUALIFY coalesce(last_ns <= lead(first_ns, 2) OVER in_order, true) AND has_start
        AND (traced_ns IS NOT NULL OR lead(step) OVER in_order - 1 = step AND lead(has_start) OVER in_order)
), in_phases AS (
    SELECT
        process, step, self_ns, if(_names_a_wait(name), self_ns, 0) AS wait_ns,
        regexp_extract('/' || path || '/', '(?s)^(?:.*[^\\])?/(data|forward|backward|optimizer|checkpoint|evaluation|gc)/', 1) AS phase
    FROM _step_events AS e JOIN timed USING (process, step)
    WHERE kind = 'range' AND e.thread_id IS NOT DISTINCT FROM opening.thread_id
), phases AS (
    SELECT
        process, step,
        _amount(if(phase = 'data', self_ns, 0)) AS data_ns,
        _amount(if(phase = 'forward', self_ns, 0)) AS forward_ns,
        _amount(if(phase = 'backward', self_ns, 0)) AS backward_ns,
        _amount(if(phase = 'optimizer', self_ns, 0)) AS optimizer_ns,
        _amount(if(phase = 'checkpoint', self_ns, 0)) AS checkpoint_ns,
        _amount(if(phase = 'evaluation', self_ns, 0)) AS evaluation_ns,
        _amount(if(phase = 'gc', self_ns, 0)) AS gc_ns,
        _amount(wait_ns) AS rank_wait_ns,
        _amount(if(phase = 'data', wait_ns, 0)) AS data_wait_ns,
        _amount(if(phase = 'forward', wait_ns, 0)) AS forward_wait_ns,
        _amount(if(phase = 'backward', wait_ns, 0)) AS backward_wait_ns,
        _amount(if(phase = 'optimizer', wait_ns, 0)) AS optimizer_wait_ns,
        _amount(if(phase = 'checkpoint', wait_ns, 0)) AS checkpoint_wait_ns,
        _amount(if(phase = 'evaluation', wait_ns, 0)) AS evaluation_wait_ns,
        _total(if(phase != '', self_ns, 0)) AS named_ns
    FROM in_phases
    GROUP BY process, step
), on_devices AS (
    SELECT
        process, step,
        _total(busy_ns) AS gpu_busy_ns,
        if(count(lead_in_ns) = count(*), _total(idle_ns), NULL) AS gpu_idle_ns,
        _total(graph_ns) AS gpu_graph_ns, count(*) AS device_count,
        _seen_comm_ns(_amount(comm_ns), gpu_graph_ns) AS gpu_comm_ns,
        if(gpu_graph_ns > 0, NULL, _total(exposed_comm_ns)) AS gpu_exposed_comm_ns
    FROM _raw_gpu_totals(true, '_unrecorded', service, version, host, rank, NULL, NULL)
    GROUP BY process, step
)
-- These processes had no ranges for phases but the program's own, so one that it never names is unknown.
SELECT
    opening.service, opening.version, opening.host, opening.rank, t.process, t.step, start_ns, duration_ns,
    if(max(data_ns) OVER own > 0, data_ns, NULL) AS data_ns,
    if(max(forward_ns) OVER own > 0, forward_ns, NULL) AS forward_ns,
    if(max(backward_ns) OVER own > 0, backward_ns, NULL) AS backward_ns,
    if(max(optimizer_ns) OVER own > 0, optimizer_ns, NULL) AS optimizer_ns,
    if(max(checkpoint_ns) OVER own > 0, checkpoint_ns, NULL) AS checkpoint_ns,
    if(max(evaluation_ns) OVER own > 0, evaluation_ns, NULL) AS evaluation_ns,
    if(max(gc_ns) OVER own > 0, gc_ns, NULL) AS gc_ns,
    duration_ns - named_ns AS other_ns,
    if(max(rank_wait_ns) OVER own > 0, rank_wait_ns, NULL) AS rank_wait_ns,
    data_wait_ns, forward_wait_ns, backward_wait_ns, optimizer_wait_ns, checkpoint_wait_ns, evaluation_wait_ns,
    1::BIGINT AS step_count, t.step AS last_step, duration_ns AS max_duration_ns,
    on_devices.* EXCLUDE (process, step)
FROM timed AS t
LEFT JOIN phases AS p ON t.process = p.process AND t.step = p.step AND NOT is_folded AND named_ns <= duration_ns
LEFT JOIN on_devices ON t.process = on_devices.process AND t.step = on_devices.step
WINDOW own AS (PARTITION BY t.process)
QUALIFY _is(opening.service, service) AND _is(opening.version, version)
    AND _is(opening.host, host) AND _is(opening.rank, rank)
    AND _in_time(start_ns, start_ns + duration_ns, since_ns, until_ns);
