-- One row per process of a job that has stopped making progress, now or when it ended, and per rank
-- of it that was not recorded. [My job hangs](hangs.md) explains the verdicts. It is worked out anew
-- for each query, from all of a job's ranks, so a condition on it changes no verdict.
CREATE MACRO _hang_rows(source) AS TABLE
WITH labels AS MATERIALIZED (
    SELECT process, service, version, host, pid FROM _described
), located AS (
    SELECT files, package_folders, _own_frame(files, package_folders) AS position
    FROM (SELECT DISTINCT files, package_folders FROM query_table(source))
)
SELECT
    h.* EXCLUDE (functions, files, lines, package_folders), host, pid,
    -- A rank that was not recorded is selected with the rest of its job.
    if(process IS NULL, min(service) OVER together, service) AS service,
    if(process IS NULL, min(version) OVER together, version) AS version,
    _frame_text(functions[position], files[position], lines[position]) AS location,
    list_transform(functions, lambda name, i: _frame_text(name, files[i], lines[i])) AS stack
FROM query_table(source) AS h
LEFT JOIN labels USING (process)
LEFT JOIN located USING (files, package_folders)
WINDOW together AS (PARTITION BY episode);

CREATE VIEW hangs AS
SELECT
    run,
    rank,
    -- `culprit`, `waiting` or `unknown`.
    role,
    -- [Why](hangs.md#the-reasons) it has that role, such as `stuck`, `dead` or `different_size`.
    reason,
    -- When it last made progress, by its own host's clock.
    since_ns,
    -- For how long it had made none when it was last heard. NULL if it reported no stall.
    duration_ns,
    -- The collective, send or receive that it is in, such as `all_reduce #17 in group 0`.
    collective,
    -- The ranks that have not arrived there; the first 64.
    waits_for,
    -- The innermost frame of the program's own code, as in `step_stacks`.
    location,
    -- The stepping thread's stack, the outermost frame first. From a dump, the stack that issued its
    -- oldest pending collective, or else its last.
    stack,
    -- Whether any of its threads held the GIL.
    holds_gil,
    -- The reason in whole sentences.
    evidence,
    -- False if it is, or [may still be](hangs.md#a-pause-or-a-hang), only a pause.
    is_hang,
    -- Whether the process has ended since.
    has_ended,
    -- The step that it is in.
    step,
    -- Its innermost phase.
    phase,
    -- A number for the rows that were judged together. It may differ in the next query.
    episode,
    service,
    version,
    host,
    pid,
    process
FROM _hang_rows('_latest_hangs');
