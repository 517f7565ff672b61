-- One row for each of the slowest 1% of a model's requests, and for the typical requests that
-- `explain` compares them with. Requests are ranked within their run, service, version and name, for
-- the ten names of a run that took the most time. Of over 500 slow ones, 500 are here, evenly spread.
-- [Inference servers](inference.md#why-the-slowest-are-slow) has the rules for sharing out the time.
-- `slowest_requests_where(...)` takes the arguments of `requests_where`.

-- The requests that may be for a model, each with the part of the store that it is compared in.
CREATE MACRO _compared_requests_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
WITH sound AS MATERIALIZED (
    SELECT r.*, start_ns + duration_ns AS end_ns
    FROM (
        FROM _requests(_read_requests_from(since_ns))
        WHERE start_ns BETWEEN 0 AND 2 ** 62 - 1024 AND duration_ns BETWEEN 1 AND 2 ** 61
    ) AS r
    WHERE _is(r.service, service) AND _is(r.version, version) AND _is(r.host, host) AND _is(r.rank, rank)
), warm_up AS (
    -- Libraries are loaded for a process's first request, and a compiler sees new shapes in the next.
    SELECT process, name, min(end_ns, 3)[-1] AS warm_ns FROM sound WHERE source IS NOT NULL GROUP BY ALL
), selected AS (
    SELECT sound.*, run, coalesce(start_ns < warm_ns, false) AS is_warm_up
    FROM sound
    LEFT JOIN warm_up USING (process, name)
    LEFT JOIN (SELECT process, run FROM _run_members) USING (process)
    WHERE _in_time(start_ns, start_ns, since_ns, until_ns)
)
SELECT s.*, hash(run, s.service, s.version, name) AS peers FROM selected AS s
-- A call outside any request counts only where there is nothing else. It may be a server's warm-up,
-- or a trainer's evaluation.
WHERE source IS DISTINCT FROM 'own call' OR (
    NOT EXISTS (FROM selected AS other WHERE other.run = s.run AND other.source IN ('calls', 'engine'))
    AND process NOT IN (SELECT DISTINCT process FROM _step_minutes WHERE step IS NOT NULL)
);

CREATE MACRO slowest_requests_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
WITH RECURSIVE compared AS MATERIALIZED (
    FROM _compared_requests_where(service, version, host, rank, since_ns, until_ns)
), ranked AS MATERIALIZED (
    FROM compared WHERE source IS NOT NULL AND NOT is_warm_up
), populations AS MATERIALIZED (
    SELECT
        peers, count(*) AS request_count, (count(*) + 99) // 100 AS slow_count,
        coalesce(median(
            coalesce(decode_ns, duration_ns - coalesce(queue_ns, 0)) / (tokens::DOUBLE - call_count)
        ) FILTER (tokens > call_count), 0) AS token_ns
    FROM ranked
    GROUP BY run, peers
    QUALIFY row_number() OVER (PARTITION BY run ORDER BY sum(duration_ns) DESC, peers) <= 10
), chosen AS MATERIALIZED (
    -- The typical requests are the fifth that is nearest the median, or 200 of them.
    SELECT *, place <= slow_count AS is_slow, row_number() OVER () AS request
    FROM (
        SELECT *, row_number() OVER (PARTITION BY peers ORDER BY duration_ns DESC, start_ns, span_id) AS place
        FROM ranked
    ) JOIN populations USING (peers)
    WHERE if(
        place <= slow_count,
        (place - 1) * 500 % slow_count < 500,
        abs(place - (request_count // 2 + 1)) <= least(request_count // 10, 100)
    )
), left_out AS (
    SELECT
        peers,
        count(*) FILTER (is_warm_up AND source IS NOT NULL) AS warm_up_count,
        count(*) FILTER (NOT is_warm_up AND source IS NULL AND duration_ns >= least_slow_ns) AS unexplained_count
    FROM compared
    JOIN (SELECT peers, min(duration_ns) AS least_slow_ns FROM chosen WHERE is_slow GROUP BY peers) USING (peers)
    GROUP BY peers
), in_traces AS MATERIALIZED (
    SELECT
        trace_id_high, trace_id_low, span_id, parent_span_id, name, start_ns AS from_ns,
        TRY_CAST(start_ns::HUGEINT + duration_ns AS BIGINT) AS to_ns
    FROM _spans SEMI JOIN (FROM chosen WHERE source = 'calls') USING (trace_id_high, trace_id_low)
    WHERE kind IN ('span', 'range') AND NOT coalesce(contains('/' || path, '/generate/'), false)
), descendants AS (
    SELECT request, trace_id_high, trace_id_low, span_id, NULL::VARCHAR AS name, start_ns AS from_ns, end_ns AS to_ns
    FROM chosen WHERE source = 'calls'
    UNION
    SELECT request, child.* EXCLUDE (parent_span_id)
    FROM in_traces AS child JOIN descendants AS above
        ON (child.trace_id_high, child.trace_id_low, child.parent_span_id)
           = (above.trace_id_high, above.trace_id_low, above.span_id)
), all_calls AS MATERIALIZED (
    SELECT
        process, trace_id_high, trace_id_low, span_id, in_span_id, began_ns AS from_ns,
        TRY_CAST(began_ns::HUGEINT + coalesce(prefill_ns, 0) AS BIGINT) AS token_at_ns,
        TRY_CAST(began_ns::HUGEINT + took_ns AS BIGINT) AS to_ns
    FROM _generations WHERE _in_time(marked_ns, marked_ns, _read_requests_from(since_ns), NULL)
), own_calls AS MATERIALIZED (
    SELECT DISTINCT request, c.span_id, c.from_ns, token_at_ns, c.to_ns
    FROM all_calls AS c
    JOIN descendants AS d ON (c.trace_id_high, c.trace_id_low, c.in_span_id) = (d.trace_id_high, d.trace_id_low, d.span_id)
    JOIN chosen USING (request)
    WHERE c.from_ns BETWEEN start_ns AND end_ns
    UNION ALL
    SELECT request, span_id, start_ns, TRY_CAST(start_ns::HUGEINT + coalesce(prefill_ns, 0) AS BIGINT), end_ns
    FROM chosen WHERE source = 'own call'
), in_processes AS (
    -- An arrival lasts from a request's start to its first call. A quick one hardly waited.
    SELECT process, 'call' AS part, NULL::VARCHAR AS name, span_id, from_ns, to_ns FROM all_calls
    UNION ALL
    SELECT process, if(queue_ns < duration_ns // 5, 'quick arrival', 'arrival'), NULL, NULL, start_ns, start_ns + queue_ns
    FROM compared WHERE source = 'calls'
    UNION ALL
    SELECT
        process, if(kind = 'compile', 'compile', 'gc'), if(kind = 'compile', attributes->>'jit.function', NULL),
        NULL, start_ns, TRY_CAST(start_ns::HUGEINT + duration_ns AS BIGINT)
    FROM _spans
    WHERE (kind = 'compile' OR kind = 'range' AND name = 'gc')
      AND _in_time(start_ns, start_ns, _read_requests_from(since_ns), NULL)
), nearby AS (
    -- The next join compares every pair, so this first drops what overlaps no chosen request.
    SELECT event.*
    FROM in_processes AS event ASOF JOIN (
        SELECT process, start_ns, max(end_ns) OVER (PARTITION BY process ORDER BY start_ns) AS reach_ns FROM chosen
    ) AS reach ON event.process = reach.process AND event.to_ns > reach.start_ns
    WHERE from_ns < reach_ns
), meanwhile AS MATERIALIZED (
    SELECT request, nearby.* EXCLUDE (process)
    FROM nearby JOIN chosen ON nearby.process = chosen.process AND from_ns < end_ns AND to_ns > start_ns
), other_calls AS MATERIALIZED (
    FROM (FROM meanwhile WHERE part = 'call') ANTI JOIN own_calls USING (request, span_id)
), waits AS (
    SELECT
        request, from_ns AS to_ns,
        coalesce(lag(own_calls.to_ns) OVER (PARTITION BY request ORDER BY from_ns), start_ns) AS began_ns
    FROM own_calls JOIN chosen USING (request)
    ANTI JOIN (FROM descendants WHERE name = 'queue') USING (request)
), handovers AS (
    -- A long collection puts a handover off until it ends, or until it runs a finaliser.
    SELECT request, to_ns AS from_ns, to_ns FROM other_calls
    UNION ALL SELECT request, from_ns, to_ns FROM meanwhile WHERE part = 'gc' AND to_ns::HUGEINT - from_ns > 10_000_000
), waits_in_line AS (
    -- A request waited its turn if its call began just after a handover: within 10 ms, or a twentieth
    -- of the wait. It was not yet in line when a request arrived that then went before it. But a
    -- newcomer can take a lock just as it is freed, and that sends the first in line to the back.
    SELECT
        w.request, greatest(began_ns, max(overtaker.from_ns)) AS from_ns, w.to_ns, began_ns,
        bool_or(overtaker.part = 'quick arrival') AS may_have_lost_its_place
    FROM waits AS w
    SEMI JOIN handovers AS before
        ON before.request = w.request AND w.to_ns >= before.from_ns
       AND w.to_ns::HUGEINT - before.to_ns <= greatest(10_000_000, (w.to_ns::HUGEINT - began_ns) // 20)
    LEFT JOIN (FROM meanwhile WHERE part IN ('arrival', 'quick arrival')) AS overtaker
        ON overtaker.request = w.request AND overtaker.from_ns > began_ns AND overtaker.to_ns < w.to_ns
    GROUP BY w.request, began_ns, w.to_ns
), handlers_work AS MATERIALIZED (
    -- A span around a call, or one that listens for the client meanwhile, explains nothing.
    SELECT request, name, from_ns, to_ns
    FROM descendants AS d
    ANTI JOIN own_calls AS c
        ON c.request = d.request AND d.from_ns < c.to_ns AND d.to_ns > c.from_ns
    WHERE name NOT IN ('gc', 'queue')
), engines AS (
    -- An engine gives durations. They are laid end to end, so that prefill ends at the first token.
    SELECT *, start_ns::HUGEINT + coalesce(first_token_ns, duration_ns) AS token_at_ns FROM chosen WHERE source = 'engine'
), intervals AS (
    SELECT request, part, from_ns, to_ns FROM meanwhile WHERE part IN ('gc', 'compile')
    UNION ALL SELECT request, 'prefill', from_ns, token_at_ns FROM own_calls
    UNION ALL SELECT request, 'decode', token_at_ns, to_ns FROM own_calls
    UNION ALL SELECT request, 'named', from_ns, to_ns FROM handlers_work
    UNION ALL SELECT request, 'in line', from_ns, to_ns FROM waits_in_line
    UNION ALL SELECT request, 'overtaken', began_ns, from_ns FROM waits_in_line WHERE may_have_lost_its_place
    UNION ALL SELECT request, 'queue', from_ns, to_ns FROM descendants WHERE name = 'queue'
    UNION ALL SELECT request, 'busy', from_ns, to_ns FROM other_calls
    UNION ALL SELECT request, 'decode', token_at_ns, token_at_ns + decode_ns FROM engines
    UNION ALL SELECT request, 'prefill', token_at_ns - prefill_ns, token_at_ns FROM engines
    UNION ALL
    SELECT request, 'queue', token_at_ns - coalesce(prefill_ns, 0) - queue_ns, token_at_ns - coalesce(prefill_ns, 0)
    FROM engines
), edges AS (
    SELECT
        request, part, unnest([1, -1]) AS change,
        unnest([greatest(from_ns, start_ns), least(to_ns, end_ns)])::BIGINT AS at_ns
    FROM intervals JOIN chosen USING (request)
    WHERE from_ns < to_ns AND from_ns < end_ns AND to_ns > start_ns
), stretches AS (
    -- Each moment goes to the first of these that it is in.
    SELECT
        request, lead(at_ns) OVER so_far - at_ns AS length_ns,
        sum(if(part = 'busy', change, 0)) OVER so_far > 0 AS is_busy,
        CASE WHEN sum(if(part = 'gc', change, 0)) OVER so_far > 0 THEN 'gc'
             WHEN sum(if(part = 'compile', change, 0)) OVER so_far > 0 THEN 'compile'
             WHEN sum(if(part = 'prefill', change, 0)) OVER so_far > 0 THEN 'prefill'
             WHEN sum(if(part = 'decode', change, 0)) OVER so_far > 0 THEN 'decode'
             WHEN sum(if(part = 'named', change, 0)) OVER so_far > 0 THEN 'named'
             WHEN sum(if(part = 'queue', change, 0)) OVER so_far > 0 THEN 'queue'
             WHEN sum(if(part = 'in line', change, 0)) OVER so_far > 0 AND is_busy THEN 'queue'
             WHEN sum(if(part = 'overtaken', change, 0)) OVER so_far > 0 AND is_busy THEN 'overtaken' END AS spent_on
    FROM edges
    WINDOW so_far AS (PARTITION BY request ORDER BY at_ns, part, change ROWS UNBOUNDED PRECEDING)
), parts AS (
    SELECT
        request,
        sum(length_ns) FILTER (spent_on = 'queue') AS queue_ns,
        sum(length_ns) FILTER (spent_on = 'prefill') AS prefill_ns,
        sum(length_ns) FILTER (spent_on = 'decode') AS decode_ns,
        sum(length_ns) FILTER (spent_on = 'gc') AS gc_ns,
        sum(length_ns) FILTER (spent_on = 'compile') AS compile_ns,
        sum(length_ns) FILTER (spent_on != 'named') AS all_ns,
        sum(length_ns) FILTER (spent_on IN ('prefill', 'decode') AND is_busy) AS shared_ns,
        sum(length_ns) FILTER (spent_on = 'overtaken') AS overtaken_ns
    FROM stretches GROUP BY request
), names AS (
    SELECT
        request,
        map_from_entries(arg_max((name, time_ns), time_ns, 10) FILTER (NOT is_compile)) AS spans_ns,
        map_from_entries(arg_max((name, time_ns), time_ns, 10) FILTER (is_compile)) AS compiles_ns
    FROM (
        SELECT request, is_compile, event.name, _total(least(to_ns, end_ns) - greatest(from_ns, start_ns)) AS time_ns
        FROM (
            SELECT request, false AS is_compile, name, from_ns, to_ns FROM handlers_work
            UNION ALL
            SELECT request, true, name, from_ns, to_ns FROM meanwhile WHERE name IS NOT NULL
        ) AS event JOIN chosen USING (request)
        WHERE from_ns < to_ns AND from_ns < end_ns AND to_ns > start_ns
        GROUP BY ALL
    )
    GROUP BY request
)
SELECT
    c.service, c.version, run, c.host, c.rank, process,
    _hex(trace_id_high) || _hex(trace_id_low) AS trace_id, name, is_slow, start_ns, duration_ns,
    coalesce(parts.queue_ns, 0)::BIGINT AS queue_ns,
    coalesce(parts.prefill_ns, 0)::BIGINT AS prefill_ns,
    coalesce(parts.decode_ns, 0)::BIGINT AS decode_ns,
    coalesce(gc_ns, 0)::BIGINT AS gc_ns,
    coalesce(compile_ns, 0)::BIGINT AS compile_ns,
    coalesce(overtaken_ns, 0)::BIGINT AS overtaken_ns,
    (duration_ns - coalesce(all_ns, 0))::BIGINT AS other_ns,
    coalesce(shared_ns, 0)::BIGINT AS shared_ns,
    coalesce(spans_ns, MAP {}::MAP(VARCHAR, BIGINT)) AS spans_ns,
    coalesce(compiles_ns, MAP {}::MAP(VARCHAR, BIGINT)) AS compiles_ns,
    tokens, prompt_tokens,
    TRY_CAST(if(tokens IS NULL, NULL, greatest(tokens::DOUBLE - call_count, 0)) * token_ns AS BIGINT) AS usual_decode_ns,
    c.prefill_ns IS NOT NULL AND c.decode_ns IS NOT NULL AND tokens IS NOT NULL
        AND (source != 'engine' OR c.queue_ns IS NOT NULL) AS is_whole,
    source = 'engine' AS is_engines, request_count, slow_count, warm_up_count, unexplained_count
FROM chosen AS c
JOIN left_out USING (peers)
LEFT JOIN parts USING (request)
LEFT JOIN names USING (request);

CREATE VIEW slowest_requests AS
SELECT
    service,
    version,
    run,
    host,
    rank,
    process,
    -- The request's trace.
    trace_id,
    -- Its name in `requests`.
    name,
    -- True for one of the slowest 1%, and false for a typical request.
    is_slow,
    -- When the server began on it.
    start_ns,
    -- How long the server took. The next seven columns add up to it.
    duration_ns,
    -- The time for which it waited for the model. Unlike in `requests`, the handler's own work is not in it.
    queue_ns,
    -- The model's time before a first token, without collections and compiles.
    prefill_ns,
    -- The model's time after that.
    decode_ns,
    -- The time in which its process collected garbage, on any thread.
    gc_ns,
    -- The time in which its process compiled, on any thread.
    compile_ns,
    -- Time that may be queueing or the handler's: the model was busy, and newcomers went before it.
    overtaken_ns,
    -- The rest, which is the handler's own time.
    other_ns,
    -- The part of prefill and decoding in which another call of `generate` ran in its process.
    shared_ns,
    -- The time of its spans and ranges outside `generate`, for the ten names that have the most.
    spans_ns,
    -- The same for the functions that were compiled meanwhile.
    compiles_ns,
    -- The tokens generated.
    tokens,
    -- The tokens in its prompts.
    prompt_tokens,
    -- What decoding its tokens would take at the median pace of the requests that were ranked.
    usual_decode_ns,
    -- False if it lacks a figure. Then a call with no first token counts as decoding, and what an engine did not tell as `other_ns`.
    is_whole,
    -- True if its figures are vLLM's or SGLang's own.
    is_engines,
    -- How many requests of this name were ranked.
    request_count,
    -- How many of them are the slowest 1%.
    slow_count,
    -- The requests that were not ranked, as they began before their process had answered three.
    warm_up_count,
    -- Those that were as slow as the slowest 1% and were not ranked, as no call of `generate` is known for them.
    unexplained_count
FROM slowest_requests_where();
