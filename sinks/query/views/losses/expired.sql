-- One row per process, sort of data and reason for which [retention](maintenance.md) has taken
-- data out of the store. It is not a loss, and `processes.events_stored` still counts its events.
CREATE VIEW expired AS
SELECT
    service,
    version,
    host,
    pid,
    rank,
    process,
    -- `spans`, which are rows of `spans` and `folded`, or `totals`, which are those of `node_stats`.
    if(removed_kind = 'rollups', 'totals', 'spans') AS data,
    -- `age`, `size` for the size cap, `disk` for room on the store's disk, or `deleted` while a
    -- deletion is under way.
    reason,
    -- How many events; for totals, how many executions.
    _total(coalesce(event_count, execution_count)) AS events,
    -- When the first of them began.
    min(first_ns) AS start_ns,
    -- When the last began. Events in between that arrived late may still be there.
    max(last_ns) AS end_ns
FROM _removed
WHERE reason != 'damaged'
GROUP BY ALL;
