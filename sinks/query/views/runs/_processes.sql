-- The ledger without the records that `gputrail run` keeps of its jobs, as those are not processes.
CREATE VIEW _job_batches AS
FROM _batches WHERE NOT coalesce(contains(resource, '"gputrail.launcher":'), false);

-- The view `processes` without its runs, which take time to work out.
CREATE VIEW _processes AS
SELECT
    process,
    latest.service AS service,
    latest.version AS version,
    latest.host AS host,
    latest.pid AS pid,
    latest.rank AS rank,
    first_seen_ns,
    last_seen_ns,
    CASE WHEN state IS DISTINCT FROM 'stopped' THEN state
         WHEN (latest.resource->>'$."error.type"') = 'KeyboardInterrupt' THEN 'interrupted'
         WHEN (latest.resource->>'$."error.type"') IS NOT NULL THEN 'failed'
         WHEN (latest.resource->>'$."process.exit.code"') != '0' THEN 'failed'
         ELSE state END AS ended,
    latest.sources AS sources,
    events_stored,
    unfinished_ranges,
    latest.open_ranges::JSON AS open_ranges,
    latest.resource::JSON AS resource,
    latest.resource->'$."gputrail.sources_off"' AS sources_off,
    events_folded
FROM (
    SELECT
        process,
        arg_max_null(b, (coalesce(sequence, -1), arrived_ns)) AS latest,
        min(first_ns) AS first_seen_ns,
        max(last_ns) AS last_seen_ns,
        max(state) FILTER (state != 'running') AS state,
        _total(event_count) AS events_stored,
        coalesce(_total(folded_count), 0) AS events_folded,
        _total(unfinished_count) AS unfinished_ranges
    FROM _job_batches AS b
    WHERE process IS NOT NULL
    GROUP BY process
);

-- The processes that have had these labels at any time, and were alive between these times.
CREATE MACRO _processes_where(service, version, host, rank, since_ns, until_ns) AS TABLE
SELECT process FROM _job_batches AS b
GROUP BY process
HAVING bool_or(
           _is(b.service, service) AND _is(b.version, version)
           AND _is(b.host, host) AND _is(b.rank, rank)
       )
   AND coalesce(_in_time(min(first_ns), max(last_ns), since_ns, until_ns), true);
