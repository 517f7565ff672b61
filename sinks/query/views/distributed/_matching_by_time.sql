CREATE MACRO _spans_where(only_service, only_version, only_host, since_ns, until_ns) AS TABLE
FROM _spans
WHERE _is(service, only_service) AND _is(version, only_version) AND _is(host, only_host)
  AND _in_time(start_ns, start_ns, since_ns, until_ns)
  AND duration_ns IS NOT NULL AND NOT unfinished;

-- Groups the processes in the table `source` into jobs, and numbers those as `run`. Processes that a
-- launcher put in different runs are never one job. Others are one job if they overlap in time. As
-- hosts' clocks may differ, they also are if no rank occurs twice and those of each host overlap.
CREATE MACRO _runs_of(source) AS TABLE
WITH lives AS (
    SELECT
        service, version, process, max(host) AS host, max(rank) AS rank,
        min(start_ns) AS first_ns, max(end_ns) AS last_ns, run_id, certain_run
    FROM query_table(source)
    LEFT JOIN (
        SELECT process, run AS run_id, if(is_certain, run, NULL) AS certain_run FROM _run_members
    ) USING (process)
    GROUP BY service, version, process, run_id, certain_run
), breaks AS (
    SELECT
        *,
        first_ns > max(last_ns) OVER (PARTITION BY service, version, certain_run ORDER BY first_ns, process
                                      ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW) AS after_all,
        first_ns > max(last_ns) OVER (PARTITION BY service, version, certain_run, host ORDER BY first_ns, process
                                      ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW) AS after_host
    FROM lives
), parts AS (
    SELECT
        *,
        CASE WHEN count(DISTINCT rank) OVER job = count(*) OVER job
              AND NOT bool_or(coalesce(after_host, false)) OVER job THEN 0
             ELSE count(*) FILTER (after_all) OVER (job ORDER BY first_ns, process) END AS part
    FROM breaks
    WINDOW job AS (PARTITION BY service, version, certain_run)
)
SELECT
    service, version, process, first_ns, last_ns, run_id,
    dense_rank() OVER (PARTITION BY service, version ORDER BY began_ns, certain_run, part) AS run
FROM (SELECT *, min(first_ns) OVER (PARTITION BY service, version, certain_run, part) AS began_ns FROM parts);

CREATE MACRO collectives_where(
    only_service := NULL, only_version := NULL, only_host := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
WITH _calls AS (
    SELECT
        service, version, host, pid, rank, process, kind, coalesce(short_name, name) AS name, path,
        step, start_ns, duration_ns, start_ns + duration_ns AS end_ns, correlation_id,
        if(kind = 'kernel', device, NULL) AS device,
        nullif(concat_ws(' ', attributes->>'$."Process Group Name"', attributes->>'$."Process Group Ranks"'), '') AS process_group,
        concat_ws(' ', attributes->>'$."Collective name"', path) AS purpose
    FROM _spans_where(only_service, only_version, only_host, since_ns, until_ns) AS s
    WHERE CASE kind WHEN 'kernel' THEN _communicates(s.name) WHEN 'range' THEN _names_a_collective(s.name) END
    -- One collective may show at several levels. Take the level that is the surest to wait.
    QUALIFY rank() OVER (
        PARTITION BY process
        ORDER BY kind != 'kernel', kind = 'range' AND regexp_matches(s.name, '^[nrx]ccl:'),
                 kind = 'range' AND NOT contains(s.name, ':')
    ) = 1
), _job_calls AS (
    SELECT
        c.*, run, run_id, hash(c.service, c.version, run) AS job,
        hash(c.service, c.version, run, kind, name, process_group) AS series,
        hash(c.process, device) AS member, coalesce(host, c.process) AS clock
    FROM _calls AS c JOIN _runs_of('_calls') AS r
      ON c.process = r.process AND c.service IS NOT DISTINCT FROM r.service
     AND c.version IS NOT DISTINCT FROM r.version
), folded_intervals AS MATERIALIZED (
    FROM _folded_intervals_of_jobs('_job_calls', only_service, only_version, only_host, since_ns, until_ns)
), job_calls AS (
    SELECT p.*, coalesce(coalesce(step, start_ns) <= h.last, false) AS is_folded
    FROM _job_calls AS p ASOF LEFT JOIN folded_intervals AS h
      ON p.job = h.job AND (step IS NOT NULL) = h.by_step AND coalesce(step, start_ns) >= h.first
), series AS (
    -- A series is all the calls of one collective and process group in a job.
    SELECT
        series, count(*) AS members, min(member) AS reference,
        count(DISTINCT (rank, device)) FILTER (rank IS NOT NULL) = count(rank) AS one_job,
        CASE WHEN bool_and(stepped) THEN 'step'
             WHEN count(DISTINCT clock) > 1 AND min(calls) = max(calls)
              AND any_value(job) NOT IN (SELECT job FROM folded_intervals) THEN 'order'
             ELSE 'time' END AS matched_by
    FROM (
        SELECT
            job, series, member, clock, max(rank) AS rank, max(device) AS device, count(*) AS calls,
            count(step) > 0 AS stepped
        FROM job_calls
        GROUP BY job, series, member, clock
    )
    GROUP BY series
), anchors AS (
    -- To match by time, each call is given to the reference rank's call that ended nearest to it.
    SELECT
        series, row_number() OVER in_order AS nearest_anchor,
        coalesce(end_ns - (end_ns - lag(end_ns) OVER in_order) // 2, 0) AS from_ns
    FROM job_calls JOIN series USING (series)
    WHERE matched_by = 'time' AND member = reference
    WINDOW in_order AS (PARTITION BY series ORDER BY end_ns)
), numbered AS (
    SELECT
        p.*, members, one_job, if(matched_by = 'step', step, NULL) AS in_step,
        coalesce(nearest_anchor, row_number() OVER (
            PARTITION BY p.series, member, in_step ORDER BY correlation_id, start_ns
        )) AS ordinal,
        if(matched_by = 'step', count(*) OVER (PARTITION BY p.series, member, in_step), 0) AS calls_in_step,
        hash(p.series, in_step, ordinal) AS collective
    FROM job_calls AS p
    JOIN series USING (series)
    ASOF LEFT JOIN anchors AS m ON p.series = m.series AND p.end_ns >= m.from_ns
), timed AS (
    SELECT
        *,
        max(start_ns) OVER on_one_clock <= min(end_ns) OVER on_one_clock AS together,
        lag(collective) OVER in_order AS previous,
        -- Both collectives had a moment at which all ranks were in them. The time between those
        -- moments is the same on every clock, and lies between these two.
        start_ns - lag(end_ns) OVER in_order AS least_gap_ns,
        end_ns - lag(start_ns) OVER in_order AS most_gap_ns
    FROM numbered
    WINDOW on_one_clock AS (PARTITION BY collective, clock),
           in_order AS (PARTITION BY series, member ORDER BY in_step NULLS FIRST, ordinal)
), instances AS (
    SELECT
        collective, min(duration_ns) AS shortest_ns,
        if(count(DISTINCT clock) = 1, max(start_ns), NULL) AS all_came_ns,
        bool_or(
            regexp_matches(name, 'send|recv', 'i')
            AND NOT regexp_matches(purpose, 'all_?(to_?all|reduce|gather)|reduce_?scatter', 'i')
        ) AS has_partner,
        CASE
            WHEN bool_or(is_folded) THEN 'folded'
            WHEN bool_or(regexp_matches(name, 'broadcast|(^|_)reduce(_(ring|tree|sum)|$)', 'i')
                         AND NOT regexp_matches(name, 'all_?reduce|cross_device', 'i')) THEN 'one way'
            WHEN max(members) = 1 THEN 'only one rank'
            WHEN NOT bool_and(one_job) THEN 'ranks repeat'
            WHEN max(members) > 2 AND has_partner THEN 'point to point'
            WHEN count(*) != max(members) OR count(DISTINCT member) != count(*)
              OR min(calls_in_step) != max(calls_in_step) THEN 'counts differ'
            WHEN NOT bool_and(together) THEN 'times disagree'
            WHEN count(DISTINCT clock) > 1 AND count(previous) = count(*) AND min(previous) = max(previous)
             AND max(least_gap_ns) > min(most_gap_ns) + abs(min(most_gap_ns)) // 10000 THEN 'times disagree'
        END AS flaw,
        -- With no shared clock, one call whose times disagree puts its whole step in doubt.
        coalesce(flaw, CASE
            WHEN count(DISTINCT clock) > 1 AND max(in_step) IS NOT NULL
             AND bool_or(flaw = 'times disagree') OVER (PARTITION BY max(series), max(in_step))
            THEN 'times disagree'
        END) AS fault,
        -- These may be two ranks of a larger job, whose sends and receives are with other ranks.
        if(has_partner AND fault = 'times disagree', 'point to point', fault) AS unmatched
    FROM timed
    GROUP BY collective
)
SELECT
    service, version, run, host, pid, rank, process, device, kind, name, process_group, path, step,
    start_ns, duration_ns, if(unmatched IS NULL, _hex(collective), NULL) AS collective,
    if(unmatched IS NULL, least(duration_ns - shortest_ns, all_came_ns - start_ns), NULL) AS waited_ns, unmatched,
    run_id
FROM timed JOIN instances USING (collective);
