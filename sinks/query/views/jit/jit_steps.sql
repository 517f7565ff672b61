-- One row per process and step in which a compile began. Those before the first step have NULL.
CREATE MACRO jit_steps_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
SELECT
    arg_max_null(c.service, start_ns) AS service,
    arg_max_null(c.version, start_ns) AS version,
    arg_max_null(c.host, start_ns) AS host,
    arg_max_null(c.rank, start_ns) AS rank,
    process, step,
    _total(greatest(end_ns - greatest(start_ns, reached_ns), 0)) AS stalled_ns,
    count(*) AS compiles,
    _total(recompiled::INTEGER) AS recompiles,
    arg_max({'compiler': compiler, 'function': function, 'path': path, 'thread_name': thread_name}, duration_ns)
        AS longest
FROM (
    SELECT
        j.service, j.version, j.host, j.rank, process, step, compiler, function, path, thread_name,
        recompiled, start_ns, duration_ns, start_ns::HUGEINT + duration_ns AS end_ns,
        max(start_ns::HUGEINT + duration_ns) OVER (
            PARTITION BY process, step ORDER BY start_ns, span_id
            ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW
        ) AS reached_ns
    FROM jit_compiles_where(service, version, host, rank, since_ns, until_ns) AS j
) AS c
GROUP BY process, step;

CREATE VIEW jit_steps AS
SELECT
    service,
    version,
    host,
    rank,
    process,
    -- The step.
    step,
    -- The time in which at least one of those compiles held a thread. The step waited for it unless
    -- that thread worked in the background.
    stalled_ns,
    -- How many began in it.
    compiles,
    recompiles,
    -- The `compiler`, `function`, `path` and `thread_name` of the longest.
    longest
FROM jit_steps_where();
