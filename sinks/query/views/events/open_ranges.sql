-- Where the threads of running processes are, and since when: one row for each innermost range that
-- was open at a process's last heartbeat. Heartbeats go on while the program hangs, also with the GIL
-- held. A thread that is in no range has no row, and one with tasks may have several.
CREATE VIEW open_ranges AS
SELECT
    service,
    version,
    host,
    pid,
    rank,
    process,
    -- The thread that began the range.
    entry.attributes."thread.id" AS thread_id,
    entry.attributes."thread.name" AS thread_name,
    -- The range's path.
    entry.name AS path,
    -- The step in which it began.
    entry.attributes."gputrail.step" AS step,
    -- When it began.
    entry.time_ns AS start_ns,
    -- How long it had been open at that heartbeat.
    greatest(last_seen_ns - entry.time_ns, 0) AS open_ns,
    -- When that was. An old one means that the process is suspended, or that its host is not heard.
    last_seen_ns
FROM (
    SELECT *, unnest(from_json(open_ranges, '[{"name": "VARCHAR", "time_ns": "BIGINT", "attributes": {
        "thread.id": "BIGINT", "thread.name": "VARCHAR", "gputrail.step": "BIGINT"
    }}]')) AS entry
    FROM _processes
    WHERE ended IS NULL
);
