-- One row per service, version, compiler and function, over all their processes.
CREATE MACRO jit_functions_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
SELECT
    c.service, c.version, compiler, function, location,
    count(DISTINCT process) AS processes,
    count(*) AS compiles,
    _total(duration_ns) AS total_ns,
    _total(c.compile_ns) AS compile_ns,
    _total(cache_hit::INTEGER) AS cache_hits,
    _total((decline_reason IS NOT NULL AND fallback IS NULL)::INTEGER + len(region_declines)) AS declined,
    count(fallback) AS fallbacks,
    _total(recompiled::INTEGER) AS recompiles,
    min(step) AS first_step,
    max(step) AS last_step
FROM jit_compiles_where(service, version, host, rank, since_ns, until_ns) AS c
GROUP BY c.service, c.version, compiler, function, location;

CREATE VIEW jit_functions AS
SELECT
    service,
    version,
    compiler,
    -- What was compiled.
    function,
    location,
    -- How many processes compiled it.
    processes,
    -- Its rows in `jit_compiles`.
    compiles,
    -- Their time, with that of the functions that were compiled for it.
    total_ns,
    compile_ns,
    -- The compiles that a cache on disk served. NULL where that is not known.
    cache_hits,
    -- Failed attempts with no fallback, and parts that were not compiled, such as graph breaks.
    declined,
    -- The compiles that left it to a slower back end.
    fallbacks,
    recompiles,
    -- The first step in which it was compiled.
    first_step,
    -- The last.
    last_step
FROM jit_functions_where();
