-- Which run each process belongs to. docs/runs.md gives the rules.

-- Every process of the ledger, `gputrail run`'s own records included, as it last described itself.
CREATE VIEW _described AS
WITH lives AS (
    SELECT
        process,
        arg_max_null(
            struct_pack(service, version, host, rank, resource), (coalesce(sequence, -1), arrived_ns)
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
    latest.rank AS rank, first_ns, last_ns, first_arrived_ns, last_arrived_ns, state, has_heartbeat,
    has_events,
    said[1] AS given_run,
    said[2] AS launch,
    split_part(said[3], '/', 1) AS rendezvous,
    nullif(split_part(said[3], '/', 2), '') AS seat,
    said[4] IS NOT NULL AS is_launcher,
    said[5] AS file_content,
    said[6] AS file_folder,
    said[7] AS replica,
    TRY_CAST(said[8] AS BIGINT) AS exit_code,
    said[9] AS exception,
    TRY_CAST(said[10] AS BIGINT) AS exception_ns,
    least(TRY_CAST(said[11] AS BIGINT), first_ns) AS started_ns
FROM (
    SELECT *, json_extract_string(latest.resource, [
        '/gputrail.run', '/gputrail.launch', '/gputrail.rendezvous', '/gputrail.launcher',
        '/gputrail.file.content', '/gputrail.file.folder', '/gputrail.replica',
        '/process.exit.code', '/error.type', '/gputrail.exception_ns', '/gputrail.started_ns'
    ]) AS said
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
            OVER (PARTITION BY service, version, alone, copy) AS founder,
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
            PARTITION BY launch IS NULL, service, version, rank, stretch
        )) AS launch),
        launch IS NULL AS is_guessed
    FROM (
        SELECT *, count_if(after_pause) OVER alike AS stretch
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
    -- Launches can join if they have one rendezvous, or else ranks of one service and version.
    SELECT
        launch, min(first_ns) AS first_ns, max(last_ns) AS last_ns, min(given_run) AS given_run,
        CASE WHEN count(rendezvous) > 0 THEN [min(first_rendezvous)]
             WHEN count(rank) > 0 OR bool_or(is_guessed)
             THEN arg_min([service, version], (is_launcher, r.first_ns, process))
             ELSE [launch] END AS meeting,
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
    -- `pause_ns` is how long before this launch all the earlier ones of its meeting had ended.
    SELECT *, max(if(pause_ns <= 0, NULL, turn)) OVER (ORDER BY turn) AS overlaps_since
    FROM (
        SELECT
            *, row_number() OVER (ORDER BY meeting, first_ns, launch) AS turn,
            first_ns - max(last_ns) OVER (
                PARTITION BY meeting ORDER BY first_ns, launch ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW
            ) AS pause_ns,
            coalesce(pause_ns > 300_000_000_000, true) AS must_begin
        FROM launches
    )
), successors AS MATERIALIZED (
    -- If a run began with this launch, the next would begin where a seat is taken a second time, or
    -- with the first launch that overlaps that one and not this run.
    SELECT own.turn, if(next.overlaps_since > own.turn, next.overlaps_since, next.turn) AS next_turn
    FROM (
        SELECT turn, min(min(retaken)) OVER (PARTITION BY any_value(period) ORDER BY turn DESC) AS retaken
        FROM (
            SELECT turn, period, if(seat IS NULL, NULL, lead(turn) OVER (PARTITION BY period, seat ORDER BY turn)) AS retaken
            FROM (SELECT turn, count_if(must_begin) OVER (ORDER BY turn) AS period, unnest(seats) AS seat FROM queued)
        )
        GROUP BY turn
    ) AS own
    JOIN queued AS next ON next.turn = own.retaken
), beginnings (turn) AS (
    SELECT turn FROM queued WHERE must_begin
    UNION ALL
    SELECT next_turn FROM beginnings JOIN successors USING (turn)
), joined AS (
    SELECT
        launch, given_run, has_own_ranks,
        arg_max(launch, turn) FILTER (turn IN (FROM beginnings)) OVER (ORDER BY turn) AS founder
    FROM queued
)
SELECT
    d.*,
    coalesce(d.given_run, found.given_run, left(md5(founder), 12)) AS run,
    -- Otherwise only labels and times suggest which other ranks are in its job.
    is_certain OR coalesce(d.given_run, found.given_run) IS NOT NULL AS is_certain
FROM described AS d
JOIN (
    SELECT process, founder, j.given_run, has_own_ranks AS is_certain
    FROM recorded JOIN joined AS j USING (launch)
    UNION ALL
    SELECT process, founder, NULL, is_certain FROM imported
) AS found USING (process);
