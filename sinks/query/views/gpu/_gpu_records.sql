-- The GPU's time as step records have it. native/recorder/steps/device_time.h defines the figures.
-- A record's rows for a device add up, and leave out what is 0.
CREATE MACRO _amount(ns) AS _total(coalesce(ns, 0));

CREATE MACRO _idle_ns(late_ns, waiting_ns, other_ns) AS
    _total(coalesce(late_ns, 0)::HUGEINT + coalesce(waiting_ns, 0) + coalesce(other_ns, 0));

-- A whole graph may hold communication, so beside one, having seen none says nothing.
CREATE MACRO _seen_comm_ns(comm_ns, graph_ns) AS if(graph_ns > 0, nullif(comm_ns, 0), comm_ns);

-- The bits of these count a process's devices, which is much faster than count(DISTINCT).
CREATE MACRO _device_bit(device) AS 1::BIGINT << (device % 62);

-- A host that waits for other ranks costs nothing while its own GPU still has work.
CREATE MACRO _wait_beside_gpu_ns(host_wait_ns, exposed_comm_ns, idle_ns) AS
    greatest(exposed_comm_ns, least(coalesce(host_wait_ns, 0), idle_ns));

CREATE MACRO _processes_with_records() AS TABLE SELECT DISTINCT process FROM _step_minutes;

CREATE MACRO _timed_by_records(service, version, host, rank, since_ns, until_ns) AS TABLE
-- The processes whose figures come from their records. Raw spans give the same figures, and are read
-- for what records cannot do: to apply the user's own rules, and to cut work at exact times.
FROM _processes_where(service, version, host, rank, since_ns, until_ns)
SEMI JOIN _processes_with_records() USING (process)
WHERE getvariable('_comm_kernels') IS NULL AND getvariable('_compute_kernels') IS NULL
  AND (since_ns IS NULL AND until_ns IS NULL OR process IN (
      SELECT DISTINCT process FROM _folded WHERE coalesce(since_ns, until_ns) IS NOT NULL AND _in_time(start_ns, end_ns, since_ns, until_ns)
      UNION ALL
      SELECT process FROM _removed WHERE _in_time(first_ns, last_ns, since_ns, until_ns)
  ));

CREATE MACRO _recorded_gpu_totals(by_step, chosen, service, version, host, rank, since_ns, until_ns) AS TABLE
WITH records AS (
    SELECT
        process, start_ns, step, device,
        min(first_ns) AS first_ns,
        coalesce(arg_min_null(lead_in_ns, (r.first_ns, lead_in_ns)), 0) AS lead_in_ns,
        sum(COLUMNS('^(busy|compute|comm|min_exposed_comm|memcpy|exposed_memcpy|graph|idle_\w+)_ns$'))
    FROM (
        FROM _step_minutes WHERE NOT by_step AND coalesce(since_ns, until_ns) IS NULL
        UNION ALL
        FROM _steps WHERE (by_step OR coalesce(since_ns, until_ns) IS NOT NULL)
          AND (since_ns IS NULL OR start_ns >= _first_record_ns(since_ns))
    ) AS r SEMI JOIN query_table(chosen) USING (process)
    WHERE r.first_ns IS NOT NULL
      AND _is(r.service, service) AND _is(r.version, version)
      AND _is(r.host, host) AND _is(r.rank, rank)
    GROUP BY process, start_ns, step, device
    HAVING (since_ns IS NULL OR max(last_ns) > since_ns) AND (until_ns IS NULL OR min(r.first_ns) < until_ns)
)
SELECT
    process, device,
    if(by_step, r.step, NULL) AS step,
    min(r.first_ns) AS first_ns,
    TRY_CAST(_amount(r.busy_ns)::HUGEINT + _idle_ns(r.idle_late_ns, r.idle_waiting_ns, r.idle_other_ns) AS BIGINT) AS span_ns,
    _amount(r.busy_ns) AS busy_ns,
    _idle_ns(r.idle_late_ns, r.idle_waiting_ns, r.idle_other_ns) AS idle_ns,
    _amount(r.compute_ns) AS compute_ns,
    _seen_comm_ns(_amount(r.comm_ns), _amount(r.graph_ns)) AS comm_ns,
    if(_amount(r.graph_ns) > 0, NULL, _amount(r.min_exposed_comm_ns)) AS exposed_comm_ns,
    _amount(r.memcpy_ns) AS memcpy_ns,
    _amount(r.exposed_memcpy_ns) AS exposed_memcpy_ns,
    _amount(r.idle_late_ns) AS idle_late_ns,
    _amount(r.idle_waiting_ns) AS idle_waiting_ns,
    _amount(r.idle_other_ns) AS idle_other_ns,
    arg_min(r.lead_in_ns, r.first_ns) AS lead_in_ns,
    _amount(r.graph_ns) AS graph_ns,
    _amount(r.min_exposed_comm_ns) AS min_exposed_comm_ns
FROM records AS r
GROUP BY 1, 2, 3;
