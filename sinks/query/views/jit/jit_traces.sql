-- One row per process and compiler that compiled anything: the fields of
-- `JitBackendOptimizationTrace`, over the whole process.
CREATE MACRO jit_traces_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
WITH chosen AS MATERIALIZED (
    SELECT process, compiler, kind, span_id, start_ns, self_ns, attributes
    FROM _jit_spans(service, version, host, rank, since_ns, until_ns)
), findings AS MATERIALIZED (
    SELECT process, compiler, event, unit, reason, is_failure, fallback
    FROM _jit_findings(service, version, host, rank, since_ns, until_ns)
), totals AS (
    SELECT
        process, compiler,
        arg_max({'service': c.service, 'version': c.version, 'host': c.host, 'rank': c.rank}, start_ns) AS latest,
        _total(compile_ns) AS own_ns,
        count(*) FILTER (is_attempt) AS function_attempts,
        count(*) FILTER (is_attempt AND decline_reason IS NULL) AS function_successes,
        _total(c.region_attempts) AS region_attempts,
        _total(c.region_successes) AS region_successes,
        _total(recompiled::INTEGER) AS recompiles
    FROM jit_compiles_where(service, version, host, rank, since_ns, until_ns) AS c
    GROUP BY process, compiler
), stages AS (
    -- A process's ids rise in the order in which stages began.
    SELECT process, compiler, list({'name': name, 'runs': runs, 'self_ns': ns} ORDER BY first_id) AS stages
    FROM (
        SELECT
            process, compiler, attributes->>'jit.stage' AS name,
            count(*) AS runs, _total(self_ns) AS ns, min(span_id) AS first_id
        FROM chosen WHERE name IS NOT NULL GROUP BY ALL
    )
    GROUP BY ALL
), phases AS (
    SELECT
        process, compiler,
        list(phase ORDER BY first_id) FILTER (phase LIKE 'optimize%') AS optimizing,
        list(phase ORDER BY first_id) FILTER (phase NOT LIKE 'optimize%') AS lowering
    FROM (
        SELECT process, compiler, attributes->>'jit.phase' AS phase, min(span_id) AS first_id
        FROM chosen GROUP BY ALL
    )
    GROUP BY ALL
), lists AS (
    SELECT
        process, compiler,
        list({'unit': sort, 'reason': reason, 'count': n} ORDER BY sort, reason)
            FILTER (event = 'decline') AS declined,
        list({'to': sort, 'reason': reason, 'count': n} ORDER BY sort, reason)
            FILTER (event = 'fallback') AS fell_back
    FROM (
        SELECT process, compiler, event, if(event = 'fallback', fallback, unit) AS sort, reason, count(*) AS n
        FROM findings GROUP BY ALL
    )
    GROUP BY ALL
), failures AS (
    SELECT
        process, compiler,
        string_agg(reason || '=' || n, ',' ORDER BY reason = 'unclassified', reason)
            FILTER (unit = 'function') AS of_functions,
        string_agg(reason || '=' || n, ',' ORDER BY reason = 'unclassified', reason)
            FILTER (unit = 'region') AS of_regions
    FROM (SELECT process, compiler, unit, reason, count(*) AS n FROM findings WHERE is_failure GROUP BY ALL)
    GROUP BY ALL
), outcomes AS (
    SELECT
        process, compiler,
        arg_max(attributes->>'jit.output', start_ns) AS output,
        arg_max_null(attributes->>'jit.error', start_ns) AS error
    FROM chosen WHERE kind = 'marker' GROUP BY ALL
)
SELECT
    latest.service AS service, latest.version AS version, latest.host AS host, latest.rank AS rank,
    process, compiler,
    {
        'backend': compiler,
        'optimizer_stages': coalesce(optimizing, []), 'lowering_stages': coalesce(lowering, []),
        'declines': coalesce(declined, []), 'fallbacks': coalesce(fell_back, [])
    } AS shared,
    {'lowering_stages': coalesce(stages.stages, []), 'compile_ns': own_ns} AS native,
    function_attempts, function_successes, region_attempts, region_successes,
    concat_ws('; ', 'functions[' || of_functions || ']', 'loops[' || of_regions || ']') AS declines,
    coalesce('functions deopts=' || recompiles, '') AS execution,
    {'output': coalesce(output, ''), 'error': error} AS outcome,
    own_ns AS compile_ns, recompiles
FROM totals
LEFT JOIN stages USING (process, compiler)
LEFT JOIN phases USING (process, compiler)
LEFT JOIN lists USING (process, compiler)
LEFT JOIN failures USING (process, compiler)
LEFT JOIN outcomes USING (process, compiler);

CREATE VIEW jit_traces AS
SELECT
    service,
    version,
    host,
    rank,
    process,
    compiler,
    -- The stages that ran, the declines and the fallbacks, in one vocabulary for all compilers.
    shared,
    -- The compiler's stages under its own names, each with its runs and its self time.
    native,
    -- Dynamo frames; Numba, Triton, JAX and CuPy compiles.
    function_attempts,
    -- Those that ended with no error.
    function_successes,
    region_attempts,
    region_successes,
    -- The reasons for the rest of each, as `functions[reason=n,…]; loops[reason=n,…]`.
    declines,
    -- `functions deopts=n`, the recompiles. Empty for CuPy, which does not expose them.
    execution,
    -- The `output` and `error` of the last `trace_jit()` block, or the exception that ended the
    -- program.
    outcome,
    -- The compiler's time, less other compilers' inside it.
    compile_ns,
    -- Compiles of a function that had been compiled before. NULL for CuPy.
    recompiles
FROM jit_traces_where();
