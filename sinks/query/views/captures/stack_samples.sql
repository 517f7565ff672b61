-- The Python stacks that a capture's sampler found, looking at each thread 100 times a second. A
-- row stands for `samples` looks in a row that found a thread with the same stack, so add up
-- `samples` and do not count rows.
CREATE VIEW stack_samples AS
SELECT
    -- The time of its first sample.
    start_ns AS time_ns,
    s.capture_id,
    service,
    version,
    host,
    pid,
    s.rank,
    s.process,
    -- The operating system's id of the thread that was sampled.
    thread_id,
    s.thread_name,
    -- The process's step at its first sample. Only a waiting thread's row runs on into other steps.
    step,
    -- How many samples it stands for.
    TRY_CAST(attributes->>'samples' AS BIGINT) AS samples,
    -- `running` on a CPU or ready to, in Python or in native code; `waiting` for anything else, the
    -- GIL included.
    attributes->>'state' AS state,
    -- The innermost function's qualified name.
    attributes->>'$.functions[#-1]' AS function,
    -- Its file.
    attributes->>'$.files[#-1]' AS file,
    -- The line that it was at.
    nullif(TRY_CAST(attributes->>'$.lines[#-1]' AS BIGINT), 0) AS line,
    -- The whole stack's functions, the outermost first.
    attributes->>'$.functions[*]' AS functions,
    -- Their files.
    attributes->>'$.files[*]' AS files,
    -- Their lines; 0 where there is none.
    TRY_CAST(attributes->'lines' AS BIGINT[]) AS lines,
    -- How many frames the stack had, which is more than the lists hold if it was too large to keep.
    TRY_CAST(attributes->>'depth' AS BIGINT) AS depth
FROM _spans AS s
WHERE kind = 'sample' AND name = 'gputrail.stack';
