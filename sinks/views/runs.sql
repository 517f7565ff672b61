-- One row per launch of a job, with all its ranks, or per import. [Runs](runs.md) has the rules.
CREATE VIEW runs AS
WITH step_counts AS (
    SELECT process, sum(greatest(0, steps.last - greatest(steps.first - 1, reached))) AS step_count
    FROM (
        SELECT *, max(steps.last) OVER (
            PARTITION BY process ORDER BY steps ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW
        ) AS reached
        FROM (SELECT DISTINCT process, unnest(steps)::STRUCT(first HUGEINT, last HUGEINT) AS steps FROM _rollups)
    )
    GROUP BY process
), members AS (
    SELECT
        *,
        -- A recorder whose spool is nearly full sends a heartbeat once a minute. Its host's
        -- clock may be wrong, so the time of arrival counts.
        state IS NULL AND least(last_arrived_ns, if(has_heartbeat, NULL, last_ns))
            > epoch_ns(now()) - 180_000_000_000 AS is_alive,
        -- What `gputrail run` saw decides. Without it, the first process of each launch does, as
        -- a job may end its workers in any way.
        row_number() OVER (
            PARTITION BY run, launch, if(launch IS NULL, rank, NULL) ORDER BY NOT is_launcher, first_ns, process
        ) = 1 AS decides
    FROM _run_members LEFT JOIN step_counts USING (process)
), summed AS (
    SELECT
        run,
        arg_min_null(struct_pack(service, version), (is_launcher, step_count IS NULL, rank, first_ns, process)) AS labels,
        min(first_ns) AS started_ns,
        max(last_ns) AS last_seen_ns,
        count(*) FILTER (NOT is_launcher) AS process_count,
        count(DISTINCT rank) FILTER (NOT is_launcher) AS rank_count,
        count(DISTINCT host) AS host_count,
        max(step_count) AS step_count,
        -- The first to fail is the likeliest cause.
        arg_min(exit_code, (last_ns, process)) FILTER (decides AND exit_code != 0) AS failure,
        bool_and(exit_code IS NOT NULL) FILTER (decides) AS all_exited,
        arg_min(exception, (last_ns, process)) AS first_exception,
        CASE
            WHEN bool_or(state = 'imported') THEN 'imported'
            WHEN bool_or(is_alive) THEN 'running'
            WHEN failure IN (-2, 130) THEN 'interrupted'
            WHEN failure < 0 THEN 'killed'
            WHEN failure > 0 THEN 'failed'
            WHEN all_exited THEN 'succeeded'
            WHEN bool_or(decides AND state IS NULL) THEN 'silent'
            WHEN bool_or(decides AND state != 'stopped') THEN 'killed'
            ELSE 'stopped'
        END AS outcome
    FROM members
    GROUP BY run
)
SELECT
    run,
    -- The service of its first rank.
    labels.service AS service,
    -- The version of its first rank.
    labels.version AS version,
    -- Its first sign of life.
    started_ns,
    -- From then until its last.
    last_seen_ns - started_ns AS duration_ns,
    -- How many ranks recorded: 1 for a job that has no ranks, and 0 if no process recorded.
    greatest(rank_count, least(process_count, 1)) AS ranks,
    -- The most steps in which any one of its processes has totals. NULL if it has no steps.
    TRY_CAST(step_count AS BIGINT) AS steps,
    -- `running`, `succeeded`, `failed`, `interrupted`, `killed`, `stopped`, `silent` or `imported`,
    -- as [Runs](runs.md#how-a-run-ended) explains.
    outcome AS state,
    -- The job's exit code, or minus the signal that ended it; of several, the first that was not 0.
    coalesce(failure, CASE WHEN outcome = 'succeeded' THEN 0 END) AS exit_code,
    -- The type of the first uncaught exception in any of its processes.
    first_exception AS exception,
    -- How many processes recorded.
    process_count AS processes,
    -- On how many hosts it ran.
    host_count AS hosts
FROM summed;
