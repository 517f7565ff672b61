-- One row per run of a process, with the labels that it had last.
CREATE VIEW processes AS
WITH runs AS (
    SELECT
        process,
        arg_max_null(b, (coalesce(sequence, -1), arrived_ns)) AS latest,
        min(first_ns) AS first_seen_ns,
        max(last_ns) AS last_seen_ns,
        max(state) FILTER (state != 'running') AS ended,
        _total(event_count) AS events_stored,
        coalesce(_total(folded_count), 0) AS events_folded,
        _total(unfinished_count) AS unfinished_ranges
    FROM _batches AS b
    WHERE process IS NOT NULL
    GROUP BY process
)
SELECT
    process,
    latest.service AS service,
    latest.version AS version,
    latest.host AS host,
    latest.pid AS pid,
    latest.rank AS rank,
    -- Its first sign of life.
    first_seen_ns,
    -- Its last. A live process gives one at least every 5 seconds.
    last_seen_ns,
    -- How it ended: `stopped` (by `stop()` or a normal exit), `recovered` (by a signal or by
    -- `os._exit`, which is normal for pool and data loader workers; its rings were read
    -- afterwards) `lost` (its rings were gone) or `imported`. NULL while it runs, or if its end has not
    -- arrived.
    ended,
    -- The sources of events that were active at its last heartbeat: `python`, `c`, `nvtx`, `cupti`,
    -- `cuda_events`, `nvml`, `cache_misses`, `torch`, `cupy`, and each compiler's, such as `jit_numba`.
    latest.sources AS sources,
    -- Its events that were stored, raw or folded.
    events_stored,
    -- How many of them are ranges that never ended.
    unfinished_ranges,
    -- Its innermost open ranges at its last heartbeat: `name` is the path, `time_ns` the start.
    latest.open_ranges::JSON AS open_ranges,
    latest.resource::JSON AS resource,
    -- Why each of the others was not, as in `sources_off->>'cupti'`.
    latest.resource->'$."gputrail.sources_off"' AS sources_off,
    -- How many of its stored events are in the summaries of `folded`.
    events_folded
FROM runs;
