-- Step records for reports on a long time. `_step_minutes` has the records of each minute and block of step
-- numbers added up, but for slow steps. A row has the `start_ns` and `step` of its first record.

-- Rows to be chosen by `start_ns` from `since_ns` to `until_ns`. Only the minutes that those cut are single records.
CREATE MACRO _steps_by_minute(since_ns, until_ns) AS TABLE
FROM _step_minutes WHERE _in_uncut_minute(start_ns, since_ns, until_ns)
UNION ALL
FROM _steps WHERE _in_cut_minute(start_ns, since_ns, until_ns);

-- No record that began before this reaches `since_ns`. A filter on it skips the earlier files.
CREATE MACRO _first_record_ns(since_ns) AS (
    SELECT min(start_ns) FROM _step_minutes
    WHERE coalesce(last_ns, 0) >= since_ns OR duration_ns::HUGEINT + start_ns + getvariable('_minute_ns') >= since_ns
);

CREATE MACRO _steps_ended_before(at_ns) AS TABLE
FROM _step_minutes WHERE start_ns < _rounded_down(_first_record_ns(at_ns), getvariable('_minute_ns'))
UNION ALL
FROM _steps
WHERE start_ns >= _rounded_down(_first_record_ns(at_ns), getvariable('_minute_ns'))
  AND start_ns < at_ns AND start_ns + duration_ns < at_ns;

-- For each process whose step numbers only go up, and which has at least fifty blocks of steps in the selected
-- minutes: the whole minutes, from `from_ns` to `to_ns`, that have `head_steps` of its own before them, and after them
-- `tail_steps` of all its run's processes. `from_step` and `to_step` are the steps that begin next at those times.
CREATE MACRO _middle_minutes(only_service, only_version, only_host, only_rank, since_ns, until_ns, head_steps, tail_steps) AS TABLE
SELECT
    process,
    min(minute_ns) FILTER (before >= head_steps) AS from_ns,
    max(minute_ns) FILTER ((total - before) * peers >= tail_steps) AS to_ns,
    min(first_step) FILTER (before >= head_steps) AS from_step,
    max(first_step) FILTER ((total - before) * peers >= tail_steps) AS to_step
FROM (
    SELECT
        process, _rounded_down(start_ns, getvariable('_minute_ns')) AS minute_ns, min(step) AS first_step,
        min(step) <= lag(max(coalesce(last_step, step))) OVER (PARTITION BY process ORDER BY minute_ns) AS goes_back,
        sum(sum(step_count)) OVER (PARTITION BY process ORDER BY minute_ns) - sum(step_count) AS before,
        sum(sum(step_count)) OVER (PARTITION BY process) AS total,
        count(*) OVER (PARTITION BY min(run), min(service), min(version), minute_ns) AS peers
    FROM _step_minutes LEFT JOIN (SELECT process, run FROM _run_members) USING (process)
    WHERE step_count > 0
      AND _is(service, only_service) AND _is(version, only_version) AND _is(host, only_host) AND _is(rank, only_rank)
      AND start_ns >= _first_whole(since_ns, getvariable('_minute_ns'))
      AND start_ns < _past_whole(until_ns, getvariable('_minute_ns'))
    GROUP BY process, minute_ns
)
GROUP BY process
HAVING max(total) >= 50 * getvariable('_block_steps') AND from_ns < to_ns AND bool_or(goes_back) IS NOT true;

-- The records of the processes in `middles`, a table of _middle_minutes(), with those minutes added up.
CREATE MACRO _with_middles_added_up(middles) AS TABLE
SELECT s.*, true AS is_by_minute
FROM _step_minutes AS s JOIN query_table(middles) USING (process) WHERE start_ns >= from_ns AND start_ns < to_ns
UNION ALL
SELECT s.*, false FROM _steps AS s JOIN query_table(middles) USING (process) WHERE start_ns < from_ns
UNION ALL
SELECT s.*, false FROM _steps AS s JOIN query_table(middles) USING (process) WHERE start_ns >= to_ns;

CREATE MACRO _without_middles(middles) AS TABLE
FROM _processes_with_records() ANTI JOIN query_table(middles) USING (process);
