-- One row per capture and Python function, from `stack_samples`, over all threads and processes.
-- Order by `self_samples` for the hottest. `hot_functions_where(capture_id := ..., process := ...,
-- rank := ..., thread_name := ...)` takes any of these filters.
CREATE MACRO hot_functions_where(
    capture_id := NULL, process := NULL, rank := NULL, thread_name := NULL
) AS TABLE
WITH stacks AS MATERIALIZED (
    SELECT
        s.capture_id AS capture, functions, files,
        sum(if(state = 'waiting', 0, samples)) AS running,
        sum(if(state = 'waiting', samples, 0)) AS waiting
    FROM stack_samples AS s
    WHERE _is(s.capture_id, capture_id) AND _is(s.process, process) AND _is(s.rank, rank)
      AND _is(s.thread_name, thread_name)
    GROUP BY capture, functions, files
), frames AS (
    -- A function that calls itself counts once in a stack.
    SELECT
        capture, running, waiting, {'function': functions[-1], 'file': files[-1]} AS innermost,
        unnest(list_distinct(
            list_transform(functions, lambda name, i: {'function': name, 'file': files[i]})
        )) AS frame
    FROM stacks
)
SELECT
    capture AS capture_id,
    frame.function AS function,
    frame.file AS file,
    _total(if(frame = innermost, running, 0)) AS self_samples,
    _total(running) AS total_samples,
    self_samples / nullif(any_value(all_running), 0) AS self_share,
    total_samples / nullif(any_value(all_running), 0) AS total_share,
    _total(if(frame = innermost, waiting, 0)) AS self_waiting_samples,
    _total(waiting) AS total_waiting_samples
FROM frames
JOIN (SELECT capture, sum(running) AS all_running FROM stacks GROUP BY capture) USING (capture)
GROUP BY capture, frame;

CREATE VIEW hot_functions AS
SELECT
    capture_id,
    -- The function's qualified name.
    function,
    -- Its file.
    file,
    -- The samples that found a thread running in it, or in native code that it called.
    self_samples,
    -- Those that found one running in it or in any function below it.
    total_samples,
    -- `self_samples` as a share, from 0 to 1, of the capture's samples of running threads.
    self_share,
    -- The same for `total_samples`.
    total_share,
    -- The samples that found a thread waiting in it.
    self_waiting_samples,
    -- Those that found one waiting in it or below it.
    total_waiting_samples
FROM hot_functions_where();
