-- One row per compile by torch.compile, Numba, Triton, JAX or CuPy. Its stages are its children in
-- `spans`. Each `jit_` view has a macro such as `jit_compiles_where(service := ..., version := ...,
-- host := ..., rank := ..., since_ns := ..., until_ns := ...)`, which goes by when a compile began.
CREATE MACRO _jit_spans(service, version, host, rank, since_ns, until_ns) AS TABLE
SELECT
    s.service, s.version, s.host, s.rank, process, kind, start_ns, duration_ns, self_ns, step, path,
    thread_name, _hex(span_id) AS span_id, capture_id, attributes, attributes->>'jit.compiler' AS compiler
FROM _spans AS s
WHERE (kind = 'compile' OR kind = 'marker' AND name = 'gputrail.jit.outcome')
  AND _is(s.service, service) AND _is(s.version, version) AND _is(s.host, host) AND _is(s.rank, rank)
  AND _in_time(start_ns, start_ns, since_ns, until_ns)
  AND compiler IS NOT NULL;

CREATE MACRO jit_compiles_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
SELECT
    s.service, s.version, s.host, s.rank, process, compiler,
    attributes->>'jit.function' AS function,
    attributes->>'jit.location' AS location,
    attributes->>'jit.signature' AS signature,
    attributes->>'jit.target' AS target,
    start_ns, duration_ns,
    TRY_CAST(attributes->>'jit.own_ns' AS BIGINT) AS compile_ns,
    step, path, thread_name, span_id, capture_id,
    coalesce(TRY_CAST(attributes->>'jit.is_function' AS BOOLEAN), false) AS is_attempt,
    TRY_CAST(attributes->>'jit.cache_hit' AS BOOLEAN) AS cache_hit,
    attributes->>'jit.declined' AS decline_reason,
    attributes->>'jit.fallback' AS fallback,
    attributes->>'jit.fallback_reason' AS fallback_reason,
    TRY_CAST(attributes->>'jit.recompiled' AS BOOLEAN) AS recompiled,
    attributes->>'jit.recompile_reason' AS recompile_reason,
    coalesce(TRY_CAST(attributes->>'jit.region_attempts' AS INTEGER), 0) AS region_attempts,
    coalesce(TRY_CAST(attributes->>'jit.region_successes' AS INTEGER), 0) AS region_successes,
    list_resize(
        coalesce(TRY_CAST(attributes->'jit.region_declines' AS VARCHAR[]), []),
        least(greatest(region_attempts::BIGINT - region_successes, 0), 10000), 'unclassified'
    ) AS region_declines,
    attributes->>'jit.detail' AS detail,
    attributes->>'jit.recompile_detail' AS recompile_detail
FROM _jit_spans(service, version, host, rank, since_ns, until_ns) AS s
WHERE kind = 'compile' AND function IS NOT NULL;

-- A row for each thing that went wrong in a compile. `is_failure` is for those that gave no code.
CREATE MACRO _jit_findings(service, version, host, rank, since_ns, until_ns) AS TABLE
SELECT c.service, c.version, process, compiler, function, location, start_ns, duration_ns, step, span_id,
       fallback, found.*
FROM jit_compiles_where(service, version, host, rank, since_ns, until_ns) AS c,
    unnest(list_concat(
        [
            {'event': if(fallback IS NULL, 'decline', NULL), 'unit': 'function',
             'reason': decline_reason, 'is_failure': true, 'detail': detail},
            {'event': 'fallback', 'unit': 'function',
             'reason': fallback_reason, 'is_failure': false, 'detail': detail},
            {'event': 'recompile', 'unit': 'function',
             'reason': recompile_reason, 'is_failure': false, 'detail': recompile_detail}
        ],
        list_transform(region_declines, lambda why: {
            'event': 'decline', 'unit': 'region', 'reason': why, 'is_failure': true, 'detail': detail
        })
    )) AS findings(found)
WHERE found.reason IS NOT NULL;

CREATE VIEW jit_compiles AS
SELECT
    service,
    version,
    host,
    rank,
    process,
    -- `torch.compile`, `numba`, `triton`, `jax` or `cupy`.
    compiler,
    -- What was compiled. For CuPy, the kernels in the source.
    function,
    -- Its file and line.
    location,
    -- The types of its arguments.
    signature,
    -- torch.compile's back end, Triton's GPU, or CuPy's `nvrtc` or `nvcc`.
    target,
    start_ns,
    -- How long it held its thread.
    duration_ns,
    -- That time less the compiles inside it, so that rows add up.
    compile_ns,
    -- The step in which it began.
    step,
    -- The ranges that were open.
    path,
    thread_name,
    span_id,
    capture_id,
    -- Whether it counts in `jit_traces.function_attempts`. A lifted loop and a backward graph do not.
    is_attempt,
    -- Whether the code came from a cache on disk. NULL for torch.compile and Numba.
    cache_hit,
    -- Why the attempt failed; NULL if it did not.
    decline_reason,
    -- The slower back end that runs the function instead: `eager` or `object_mode`.
    fallback,
    -- Why it does.
    fallback_reason,
    -- Whether the function had been compiled before. NULL for CuPy.
    recompiled,
    -- What was different this time.
    recompile_reason,
    -- Parts of the function: graphs and graph breaks; lifted or parallel loops.
    region_attempts,
    -- Those that were compiled.
    region_successes,
    -- The reason for each of the others.
    region_declines,
    -- The compiler's own words on a decline or a fallback.
    detail,
    -- The guard that failed, or the signature beside the one before.
    recompile_detail
FROM jit_compiles_where();
