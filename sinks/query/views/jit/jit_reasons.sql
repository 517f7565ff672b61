-- One row per service, version, compiler, function and reason for a decline, a fallback or a
-- recompile.
CREATE MACRO jit_reasons_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
SELECT
    compiles.service, compiles.version, compiler, function, location, event, unit, reason,
    _total(n) AS occurrences,
    _total(ns) AS total_ns,
    list_sort(list_distinct(list(step))) AS steps,
    arg_max(compile_detail, began_ns) AS detail
FROM (
    SELECT
        f.service, f.version, compiler, function, location, event, unit, reason, process, span_id, step,
        count(*) AS n, max(duration_ns) AS ns, max(start_ns) AS began_ns, max(f.detail) AS compile_detail
    FROM _jit_findings(service, version, host, rank, since_ns, until_ns) AS f
    WHERE event IS NOT NULL
    GROUP BY ALL
) AS compiles
GROUP BY ALL;

CREATE VIEW jit_reasons AS
SELECT
    service,
    version,
    compiler,
    -- What was compiled.
    function,
    location,
    -- `decline`, `fallback` or `recompile`.
    event,
    -- `function`, or `region` for a part of one.
    unit,
    -- The compiler's reason, in lower case with underscores.
    reason,
    -- How often, in all processes.
    occurrences,
    -- The time of the compiles in which it happened. One compile can be in several rows.
    total_ns,
    -- The steps in which they began.
    steps,
    -- The compiler's own words on the latest.
    detail
FROM jit_reasons_where();
