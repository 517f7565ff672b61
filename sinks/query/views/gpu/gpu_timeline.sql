-- One row per process and device: how the GPU's time was spent. Work on several streams at once
-- counts once, and `kernel_rules` says which kernels communicate. Each `gpu_` view has a macro that
-- filters first, as in `gpu_timeline_where(service := ..., version := ..., host := ..., rank := ...,
-- since_ns := ..., until_ns := ...)`. This view and `gpu_steps` come from the step records, so they
-- include work that was folded or has expired. [Reports](reports.md#records-and-raw-spans) says when
-- raw spans are read instead, and how those two times then cut the work.
CREATE MACRO _sliced(work_table) AS TABLE
-- A row for each piece of raw work: the idle gap before it, and the busy time until the next one
-- starts. These are the slices of native/recorder/steps/device_time.h, and tests hold the two equal.
WITH ordered AS (
    SELECT
        *,
        lead(from_ns) OVER earlier AS next_ns,
        max(CASE WHEN NOT (copies OR communicates OR is_graph) THEN to_ns END) OVER earlier AS compute_to_ns,
        max(CASE WHEN communicates THEN to_ns END) OVER earlier AS comm_to_ns,
        max(CASE WHEN copies THEN to_ns END) OVER earlier AS copy_to_ns,
        max(CASE WHEN is_graph THEN to_ns END) OVER earlier AS graph_to_ns
    FROM query_table(work_table)
    WINDOW earlier AS (
        PARTITION BY process_number, device ORDER BY from_ns, correlation_id
        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    )
)
-- Nothing starts within a slice, so each sort of work covers its first so many nanoseconds.
SELECT
    process_number, device, step, correlation_id, from_ns, copies, follows_folded,
    if(follows_folded, 0, greatest(from_ns - greatest(compute_to_ns, comm_to_ns, copy_to_ns, graph_to_ns), 0))
        AS idle_ns,
    least(next_ns, greatest(from_ns, compute_to_ns, if(copies OR communicates OR is_graph, NULL, to_ns)))
        - from_ns AS compute_ns,
    least(next_ns, greatest(from_ns, comm_to_ns, if(communicates, to_ns, NULL)))
        - from_ns AS comm_ns,
    least(next_ns, greatest(from_ns, copy_to_ns, if(copies, to_ns, NULL)))
        - from_ns AS memcpy_ns,
    least(next_ns, greatest(from_ns, graph_to_ns, if(is_graph, to_ns, NULL)))
        - from_ns AS graph_ns
FROM ordered;

CREATE MACRO _gpu_slices_of(chosen, service, version, host, rank, since_ns, until_ns) AS TABLE
-- The slices of the chosen processes' whole steps, each with its launch.
WITH numbered AS MATERIALIZED (
    -- A number sorts and joins much faster than the id.
    SELECT process, row_number() OVER (ORDER BY process)::INTEGER AS process_number
    FROM query_table(chosen)
), _never_folded AS (
    FROM numbered ANTI JOIN (
        FROM _summaries_of(chosen, since_ns, until_ns) WHERE is_lacking
    ) USING (process)
), _work_to_slice AS (
    SELECT * EXCLUDE (is_summed), false AS follows_folded
    FROM _gpu_work('_never_folded', service, version, host, rank, since_ns, until_ns)
    UNION ALL BY NAME
    SELECT * EXCLUDE (process, is_summed)
    FROM _whole_gpu_work(chosen, service, version, host, rank, since_ns, until_ns) JOIN numbered USING (process)
), slices AS (
    FROM _sliced('_work_to_slice')
), wanted_calls AS MATERIALIZED (
    -- Calls are looked for up to ten minutes outside the chosen time, but only those of its work are kept.
    SELECT process, process_number, coalesce(first_id, -1 - getvariable('_too_large')) AS first_id, coalesce(last_id, getvariable('_too_large')) AS last_id
    FROM numbered LEFT JOIN (
        SELECT process_number, min(correlation_id) AS first_id, max(correlation_id) AS last_id
        FROM _gpu_work('numbered', service, version, host, rank, since_ns, until_ns)
        WHERE coalesce(since_ns, until_ns) IS NOT NULL
        GROUP BY process_number
    ) USING (process_number)
), launches AS (
    -- A call may be listed twice.
    SELECT
        process_number, correlation_id,
        min(start_ns) AS called_ns,
        max(start_ns + coalesce(duration_ns, 0)) AS returned_ns,
        max(thread_id) AS thread_id
    FROM _spans JOIN wanted_calls USING (process)
    WHERE kind = 'runtime' AND correlation_id BETWEEN first_id AND last_id
      AND (since_ns IS NULL OR start_ns > since_ns - 600_000_000_000)
      AND (until_ns IS NULL OR start_ns - 600_000_000_000 < until_ns)
    GROUP BY process_number, correlation_id
)
SELECT
    process, slices.*, thread_id,
    -- A launch can take seconds to load its kernel, which is the host's time. A copy's call may be
    -- waiting for the GPU, which is not.
    if(copies, called_ns, returned_ns) AS launch_ns,
    if(launch_ns IS NULL, 0, idle_ns - least(idle_ns, greatest(from_ns - launch_ns, 0))) AS late_ns,
    if(launch_ns IS NULL, 0, idle_ns - late_ns) AS waiting_ns,
    if(launch_ns IS NULL, idle_ns, 0) AS other_ns
FROM slices LEFT JOIN launches USING (process_number, correlation_id) JOIN numbered USING (process_number);

CREATE MACRO _gpu_slices(service, version, host, rank, since_ns, until_ns) AS TABLE
WITH _selected AS MATERIALIZED (FROM _processes_where(service, version, host, rank, since_ns, until_ns))
FROM _gpu_slices_of('_selected', service, version, host, rank, since_ns, until_ns);

-- Adds up slices. A whole graph may hold any amount of communication, so with one it is not known.
CREATE MACRO _exposed_comm_ns(comm_ns, compute_ns, graph_ns) AS
    if(max(graph_ns) > 0, NULL, _total(greatest(comm_ns - compute_ns, 0)));

CREATE MACRO _raw_gpu_totals(by_step, chosen, service, version, host, rank, since_ns, until_ns) AS TABLE
SELECT
    process, device,
    if(by_step, s.step, NULL) AS step,
    min(from_ns) AS first_ns,
    _total(greatest(s.compute_ns, s.comm_ns, s.memcpy_ns, s.graph_ns) + s.idle_ns) AS span_ns,
    _total(greatest(s.compute_ns, s.comm_ns, s.memcpy_ns, s.graph_ns)) AS busy_ns,
    _total(s.idle_ns) AS idle_ns,
    _total(s.compute_ns) AS compute_ns,
    _seen_comm_ns(_total(s.comm_ns), max(s.graph_ns)) AS comm_ns,
    _exposed_comm_ns(s.comm_ns, s.compute_ns, s.graph_ns) AS exposed_comm_ns,
    _total(s.memcpy_ns) AS memcpy_ns,
    _total(greatest(s.memcpy_ns - greatest(s.compute_ns, s.comm_ns, s.graph_ns), 0)) AS exposed_memcpy_ns,
    _total(late_ns) AS idle_late_ns,
    _total(waiting_ns) AS idle_waiting_ns,
    _total(other_ns) AS idle_other_ns,
    if(min(if(follows_folded, from_ns, NULL)) = first_ns, NULL, first_ns - min(from_ns - s.idle_ns))
        AS lead_in_ns,
    _total(s.graph_ns) AS graph_ns,
    _total(greatest(s.comm_ns - greatest(s.compute_ns, s.graph_ns), 0)) AS min_exposed_comm_ns
FROM _gpu_slices_of(chosen, service, version, host, rank, since_ns, until_ns) AS s
GROUP BY 1, 2, 3;

CREATE MACRO _timed_by_spans(service, version, host, rank, since_ns, until_ns) AS TABLE
FROM _processes_where(service, version, host, rank, since_ns, until_ns)
ANTI JOIN _timed_by_records(service, version, host, rank, since_ns, until_ns) USING (process);

CREATE MACRO _gpu_totals(by_step, service, version, host, rank, since_ns, until_ns) AS TABLE
WITH _by_records AS MATERIALIZED (FROM _timed_by_records(service, version, host, rank, since_ns, until_ns)),
     _by_spans AS MATERIALIZED (FROM _timed_by_spans(service, version, host, rank, since_ns, until_ns))
FROM _recorded_gpu_totals(by_step, '_by_records', service, version, host, rank, since_ns, until_ns)
UNION ALL BY NAME
FROM _raw_gpu_totals(by_step, '_by_spans', service, version, host, rank, since_ns, until_ns);

CREATE MACRO gpu_timeline_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
WITH _from_spans AS MATERIALIZED (FROM _timed_by_spans(service, version, host, rank, since_ns, until_ns))
SELECT
    labels.*, coalesce(whole.device, partly_folded.device) AS device,
    whole.* EXCLUDE (process, device, step, lead_in_ns, graph_ns, min_exposed_comm_ns),
    coalesce(all_ns - coalesce(span_ns, 0), 0) AS folded_ns,
    coalesce(folded_work_ns, 0) AS folded_work_ns,
    graph_ns, min_exposed_comm_ns
FROM _gpu_totals(false, service, version, host, rank, since_ns, until_ns) AS whole
FULL JOIN _all_gpu_time('_from_spans', service, version, host, rank, since_ns, until_ns) AS partly_folded
  ON whole.process = partly_folded.process AND whole.device IS NOT DISTINCT FROM partly_folded.device
JOIN _labels(service, version, rank) AS labels
  ON labels.process = coalesce(whole.process, partly_folded.process);

CREATE VIEW gpu_timeline AS
SELECT
    service,
    version,
    host,
    rank,
    process,
    device,
    -- When the first kernel, copy or memset began. This and all figures but the two of folded work
    -- are NULL if all the work is left out.
    first_ns,
    -- From then until the last one ended, without the time that is left out.
    span_ns,
    -- The time in which any of them ran. It includes the gaps inside the graphs of `graph_ns`.
    busy_ns,
    -- The rest of the span. Work that is in `losses` makes it too high.
    idle_ns,
    -- The time in which a memset, or a kernel that does not communicate, ran outside a whole graph.
    compute_ns,
    -- The time in which a kernel that communicates ran outside a whole graph. It is NULL, and not 0,
    -- if none did and `graph_ns` is over 0.
    comm_ns,
    -- The part of that with no compute beside it. NULL if `graph_ns` is over 0.
    exposed_comm_ns,
    -- The time in which a copy ran outside a whole graph.
    memcpy_ns,
    -- The part of that with no compute, communication or whole graph beside it.
    exposed_memcpy_ns,
    -- Idle time in which the host had not yet launched the next work: until a kernel's or memset's
    -- call returned, or a copy's began.
    idle_late_ns,
    -- Idle time after that: launch latency, or a wait for an event or another process.
    idle_waiting_ns,
    -- Idle time before work whose launch was not seen. The three add up to `idle_ns`.
    idle_other_ns,
    -- The time that is left out, as it was read from raw spans and executions in it were folded. With `span_ns`, it reaches from the
    -- first work of all to the last.
    folded_ns,
    -- The sum of the work in that time. Work on several streams at once counts on each. A summary that
    -- `since_ns` or `until_ns` cuts counts in proportion.
    folded_work_ns,
    -- The time in which a [whole graph](reports.md#cuda-graphs) ran. It may be compute, communication,
    -- copies or gaps.
    graph_ns,
    -- Communication with neither compute nor a whole graph beside it: the least that was exposed.
    -- With no such graph it equals `exposed_comm_ns`.
    min_exposed_comm_ns
FROM gpu_timeline_where();
