-- Which run each process belongs to. docs/runs.md gives the rules.

-- Every process of the ledger, `gputrail run`'s own records included, as it last described itself.
CREATE VIEW _described AS
WITH lives AS (
    SELECT
        process,
        arg_max_null(
            struct_pack(service, version, host, pid, rank, resource), (coalesce(sequence, -1), arrived_ns)
        ) AS latest,
        min(first_ns) AS first_ns,
        max(last_ns) AS last_ns,
        min(arrived_ns) AS first_arrived_ns,
        max(arrived_ns) AS last_arrived_ns,
        max(state) FILTER (state != 'running') AS state,
        count(sequence) > 0 AS has_heartbeat,
        bool_or(event_count > 0) AS has_events
    FROM _batches
    WHERE process IS NOT NULL
    GROUP BY process
)
SELECT
    process, latest.service AS service, latest.version AS version, latest.host AS host,
    latest.pid AS pid, latest.rank AS rank, first_ns, last_ns, first_arrived_ns, last_arrived_ns, state, has_heartbeat,
    has_events,
    fields[1] AS given_run,
    fields[2] AS launch,
    split_part(fields[3], '/', 1) AS rendezvous,
    nullif(split_part(fields[3], '/', 2), '') AS seat,
    fields[4] IS NOT NULL AS is_launcher,
    fields[5] AS file_content,
    fields[6] AS file_folder,
    fields[7] AS replica,
    TRY_CAST(fields[8] AS BIGINT) AS exit_code,
    fields[9] AS exception,
    TRY_CAST(fields[10] AS BIGINT) AS exception_ns,
    least(TRY_CAST(fields[11] AS BIGINT), first_ns) AS started_ns,
    latest.pid AS pid,
    fields[12] AS child_exits,
    fields[13] IS NOT NULL AS was_terminated,
    -- producers/frameworks/torch_collectives.py words the reasons.
    coalesce(regexp_matches(fields[14], 'is not followed|cannot follow'), false) AS has_unfollowed_group
FROM (
    SELECT *, json_extract_string(latest.resource, [
        '/gputrail.run', '/gputrail.launch', '/gputrail.rendezvous', '/gputrail.launcher',
        '/gputrail.file.content', '/gputrail.file.folder', '/gputrail.replica',
        '/process.exit.code', '/error.type', '/gputrail.exception_ns', '/gputrail.started_ns',
        '/gputrail.child_exits', '/gputrail.terminated', '/gputrail.sources_off/collectives'
    ]) AS fields
    FROM lives
);

CREATE VIEW _run_members AS
WITH RECURSIVE described AS MATERIALIZED (
    FROM _described
), files AS (
    -- A rank's files from a second folder are another job's. A file with no rank stands alone.
    SELECT
        service, version, file_content, min(rank) AS rank, min(file_folder) AS folder,
        if(count(rank) + count(replica) = 0, file_content, NULL) AS alone,
        min(replica) AS replica, min(first_arrived_ns) AS arrived_ns, list(process) AS processes
    FROM described
    WHERE file_content IS NOT NULL
    GROUP BY service, version, file_content
), imported AS (
    SELECT
        unnest(processes) AS process,
        arg_min(list_min(processes), (arrived_ns, file_content))
            OVER (PARTITION BY service, version, alone, copy) AS first_member,
        alone IS NULL AS is_certain
    FROM (
        SELECT *, dense_rank() OVER (
            PARTITION BY service, version, alone, rank, replica ORDER BY folder_arrived_ns, folder
        ) AS copy
        FROM (
            SELECT *, min(arrived_ns) OVER (PARTITION BY service, version, folder) AS folder_arrived_ns
            FROM files
        )
    )
), recorded AS MATERIALIZED (
    -- A sender that names no launch gets one for as long as some process with its labels lives.
    SELECT
        * REPLACE (coalesce(launch, arg_min(process, (first_ns, process)) OVER (
            PARTITION BY launch IS NULL, service, version, rank, burst
        )) AS launch),
        launch IS NULL AS is_guessed
    FROM (
        SELECT *, count_if(after_pause) OVER alike AS burst
        FROM (
            SELECT *, coalesce(first_ns > max(last_ns) OVER (
                alike ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW
            ), true) AS after_pause
            FROM described
            WHERE file_content IS NULL
            WINDOW alike AS (PARTITION BY launch IS NULL, service, version, rank ORDER BY first_ns, process)
        )
        WINDOW alike AS (PARTITION BY launch IS NULL, service, version, rank ORDER BY first_ns, process)
    )
), launches AS (
    -- Launches can form one run if they have the same `join_key`: their rendezvous, or else the service
    -- and version of their ranks. `seats` are the node numbers or ranks that a launch takes in it.
    SELECT
        launch, min(first_ns) AS first_ns, max(last_ns) AS last_ns, min(given_run) AS given_run,
        CASE WHEN count(rendezvous) > 0 THEN [min(first_rendezvous)]
             WHEN count(rank) > 0 OR bool_or(is_guessed)
             THEN arg_min([service, version], (is_launcher, r.first_ns, process))
             ELSE [launch] END AS join_key,
        CASE WHEN count(rendezvous) > 0
             THEN list(DISTINCT coalesce(seat, rank::VARCHAR)) FILTER (rendezvous = first_rendezvous)
             WHEN bool_or(is_guessed) THEN [coalesce(min(rank)::VARCHAR, '')]
             ELSE coalesce(list(DISTINCT rank::VARCHAR) FILTER (NOT is_launcher), [min(rank)::VARCHAR])
        END AS seats,
        count(rendezvous) > 0 OR NOT bool_or(is_guessed) AND len(seats) > 1 AS has_own_ranks
    FROM (
        SELECT *, arg_min(rendezvous, (first_ns, process)) OVER (PARTITION BY launch) AS first_rendezvous
        FROM recorded
    ) AS r
    GROUP BY launch
), queued AS MATERIALIZED (
    -- `pause_ns` is how long before this launch all the earlier ones with its `join_key` had ended.
    SELECT *, max(if(pause_ns <= 0, NULL, ordinal)) OVER (ORDER BY ordinal) AS overlaps_since
    FROM (
        SELECT
            *, row_number() OVER (ORDER BY join_key, first_ns, launch) AS ordinal,
            first_ns - max(last_ns) OVER (
                PARTITION BY join_key ORDER BY first_ns, launch ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW
            ) AS pause_ns,
            coalesce(pause_ns > 300_000_000_000, true) AS must_begin
        FROM launches
    )
), successors AS MATERIALIZED (
    -- If a run began with this launch, the next would begin where a seat is taken a second time, or
    -- with the first launch that overlaps that one and not this run.
    SELECT own.ordinal, if(next.overlaps_since > own.ordinal, next.overlaps_since, next.ordinal) AS next_ordinal
    FROM (
        SELECT ordinal, min(min(retaken)) OVER (PARTITION BY any_value(period) ORDER BY ordinal DESC) AS retaken
        FROM (
            SELECT ordinal, period, if(seat IS NULL, NULL, lead(ordinal) OVER (PARTITION BY period, seat ORDER BY ordinal)) AS retaken
            FROM (SELECT ordinal, count_if(must_begin) OVER (ORDER BY ordinal) AS period, unnest(seats) AS seat FROM queued)
        )
        GROUP BY ordinal
    ) AS own
    JOIN queued AS next ON next.ordinal = own.retaken
), beginnings (ordinal) AS (
    SELECT ordinal FROM queued WHERE must_begin
    UNION ALL
    SELECT next_ordinal FROM beginnings JOIN successors USING (ordinal)
), joined AS (
    SELECT
        launch, given_run, has_own_ranks,
        arg_max(launch, ordinal) FILTER (ordinal IN (FROM beginnings)) OVER (ORDER BY ordinal) AS first_member
    FROM queued
)
SELECT
    d.*,
    coalesce(d.given_run, found.given_run, left(md5(first_member), 12)) AS run,
    -- If this is false, only labels and times suggest which other ranks are in its job.
    is_certain OR coalesce(d.given_run, found.given_run) IS NOT NULL AS is_certain
FROM described AS d
JOIN (
    SELECT process, first_member, j.given_run, has_own_ranks AS is_certain
    FROM recorded JOIN joined AS j USING (launch)
    UNION ALL
    SELECT process, first_member, NULL, is_certain FROM imported
) AS found USING (process);
