-- One row per request that a server answered: a span of kind `server`, a request of vLLM or SGLang,
-- or a call of Transformers' `generate` outside any of those. What is not known is NULL.
-- `requests_where(service := ..., version := ..., host := ..., rank := ..., since_ns := ...,
-- until_ns := ...)` goes by when a request began.
CREATE MACRO _count_in(attributes, key) AS TRY_CAST(attributes->>('$."' || key || '"') AS BIGINT);

CREATE MACRO _has_engine_figures(attributes) AS coalesce(contains(attributes, '"gen_ai.latency.'), false);

-- OpenTelemetry's ASGI middleware has such a span for each piece of an answer.
CREATE MACRO _sends_body(attributes) AS
    coalesce(contains(attributes, '"asgi.event.type":"http.response.body"'), false);

-- An engine gives seconds. It subtracts a time of 0 for what never happened, as after an abort.
CREATE MACRO _engine_latency_ns(attributes, key, duration_ns) AS list_filter(
    [TRY_CAST(TRY_CAST(attributes->>('$."gen_ai.latency.' || key || '"') AS DOUBLE) * 1e9 AS BIGINT)],
    lambda latency_ns: latency_ns >= 0 AND latency_ns / 2 <= duration_ns
)[1];

-- The markers that producers/frameworks/transformers_generate.py leaves, one for each call.
CREATE VIEW _generations AS
SELECT
    s.service, s.version, s.host, s.rank, process, trace_id_high, trace_id_low, span_id,
    TRY_CAST('0x' || (attributes->>'span_id') AS UBIGINT)::BIT::BIGINT AS in_span_id,
    start_ns AS marked_ns,
    _count_in(attributes, 'call') AS call_number,
    _count_in(attributes, 'start_ns') AS began_ns,
    _count_in(attributes, 'duration_ns') AS took_ns,
    _count_in(attributes, 'prefill_ns') AS prefill_ns,
    _count_in(attributes, 'tokens') AS tokens,
    _count_in(attributes, 'prompt_tokens') AS prompt_tokens,
    (attributes->>'streamed') IS NOT NULL AS is_streamed,
    (attributes->>'error') IS NOT NULL AS failed
FROM _spans AS s
WHERE kind = 'marker' AND name = 'gputrail.generation';

-- DuckDB cannot use the view `losses` under a macro that has a parameter named `service`.
CREATE VIEW _processes_with_losses AS
SELECT process FROM _batches
GROUP BY process
HAVING bool_or(cardinality(lost) > 0 OR state = 'lost') OR max(sequence) >= sum(coalesce(batch_count, 1));

-- The times at which a call may have ended whose marker was lost. After a process's last marker they
-- have no end.
CREATE VIEW _lost_generations AS
WITH numbered AS (
    SELECT
        process, marked_ns, call_number,
        lag(call_number, 1, 0) OVER calls AS number_before,
        lag(marked_ns, 1, 0) OVER calls AS before_ns,
        lead(call_number) OVER calls IS NULL AS is_last
    FROM _generations SEMI JOIN _processes_with_losses USING (process)
    WINDOW calls AS (PARTITION BY process ORDER BY call_number)
)
SELECT process, before_ns AS from_ns, marked_ns AS to_ns FROM numbered WHERE call_number > number_before + 1
UNION ALL
SELECT process, marked_ns, NULL FROM numbered WHERE is_last;

-- An hour more is read than is asked for, so that the calls of a request that began earlier are still
-- known as its own.
CREATE MACRO _read_requests_from(since_ns) AS since_ns::BIGINT - 3_600_000_000_000;

-- All requests from this time on, or all if it is NULL. `source` says whose the figures are.
CREATE MACRO _requests(earliest_ns) AS TABLE
WITH RECURSIVE application_spans AS (
    -- An engine's other processes have parts of a request, and their labels may differ.
    SELECT
        s.service, s.version, s.host, s.rank, process, trace_id_high, trace_id_low, span_id,
        parent_span_id, name, start_ns, duration_ns, status,
        _has_engine_figures(attributes) AS is_engines,
        coalesce(span_kind = 'server', false) OR is_engines AS is_request,
        if(is_engines, attributes, NULL) AS figures
    FROM _spans AS s
    WHERE kind = 'span' AND span_kind IS NOT NULL AND span_id IS NOT NULL AND NOT _sends_body(attributes)
      AND _in_time(start_ns, start_ns, earliest_ns, NULL)
), owners AS (
    -- Each span that is in a request, with the nearest request above it. A span may have been stored
    -- twice, and UNION also ends a cycle of parents.
    SELECT trace_id_high, trace_id_low, span_id, span_id AS request_id, start_ns, duration_ns
    FROM application_spans WHERE is_request
    UNION
    SELECT child.trace_id_high, child.trace_id_low, child.span_id, above.request_id,
           above.start_ns, above.duration_ns
    FROM application_spans AS child JOIN owners AS above
        ON (child.trace_id_high, child.trace_id_low, child.parent_span_id)
           = (above.trace_id_high, above.trace_id_low, above.span_id)
    WHERE NOT child.is_request
), calls AS (
    -- A background task keeps the context of the request that started it, long after that has ended.
    SELECT g.*, if(began_ns::HUGEINT - o.start_ns BETWEEN 0 AND o.duration_ns, o.request_id, NULL) AS request_id
    FROM _generations AS g LEFT JOIN owners AS o
        ON (g.trace_id_high, g.trace_id_low, g.in_span_id) = (o.trace_id_high, o.trace_id_low, o.span_id)
    WHERE _in_time(marked_ns, marked_ns, earliest_ns, NULL)
), generated AS (
    SELECT
        trace_id_high, trace_id_low, request_id AS span_id,
        count(*) AS call_count,
        min(began_ns) AS began_ns,
        TRY_CAST(min(began_ns::HUGEINT + prefill_ns) FILTER (is_streamed) AS BIGINT) AS streamed_at_ns,
        if(count(prefill_ns) = count(*), _total(prefill_ns), NULL) AS all_prefill_ns,
        if(count(prefill_ns) = count(*), min(began_ns::HUGEINT + prefill_ns), NULL) AS first_token_at_ns,
        if(count(prefill_ns) = count(*), _total(took_ns::HUGEINT - prefill_ns), NULL) AS decode_ns,
        if(count(tokens) = count(*), _total(tokens), NULL) AS tokens,
        if(count(prompt_tokens) = count(*), _total(prompt_tokens), NULL) AS prompt_tokens
    FROM calls WHERE request_id IS NOT NULL
    GROUP BY trace_id_high, trace_id_low, request_id
), first_sends AS (
    -- A token waits for the server's other threads on its way to the client. Where events were lost,
    -- the first piece that is stored may be a later one.
    SELECT g.trace_id_high, g.trace_id_low, g.span_id, min(send.start_ns) AS sent_at_ns
    FROM generated AS g JOIN _spans AS send
        ON (g.trace_id_high, g.trace_id_low, g.span_id)
           = (send.trace_id_high, send.trace_id_low, send.parent_span_id)
    ANTI JOIN _processes_with_losses USING (process)
    WHERE kind = 'span' AND _sends_body(attributes) AND send.start_ns >= streamed_at_ns
      AND _in_time(start_ns, start_ns, earliest_ns, NULL)
    GROUP BY ALL
), sglang_queues AS (
    SELECT trace_id_high, trace_id_low, request_id AS span_id, max(wait.duration_ns) AS queue_ns
    FROM application_spans AS wait JOIN owners USING (trace_id_high, trace_id_low, span_id)
    WHERE name = 'prefill_waiting'
    GROUP BY trace_id_high, trace_id_low, request_id
), answered AS (
    SELECT DISTINCT ON (trace_id_high, trace_id_low, span_id)
        r.*,
        gap.from_ns IS NOT NULL AND coalesce(gap.to_ns >= r.start_ns, true) AS may_lack_calls
    FROM (FROM application_spans WHERE is_request) AS r
    ASOF LEFT JOIN _lost_generations AS gap
        ON r.process = gap.process AND r.start_ns::HUGEINT + r.duration_ns >= gap.from_ns
), found AS (
    SELECT
        r.service, r.version, r.host, r.rank, process, trace_id_high, trace_id_low, span_id,
        -- SGLang ends the name with the request's id.
        if(is_engines, regexp_replace(name, '^ ?(.*Req) \S*$', '\1'), name) AS name,
        start_ns, duration_ns, status,
        CASE WHEN is_engines THEN 'engine'
             WHEN call_count > 0 AND NOT may_lack_calls THEN 'calls' END AS source,
        coalesce(call_count, 1) AS call_count,
        CASE WHEN is_engines
                 THEN coalesce(_engine_latency_ns(figures, 'time_in_queue', duration_ns), q.queue_ns)
             WHEN NOT may_lack_calls THEN TRY_CAST(g.began_ns::HUGEINT - start_ns AS BIGINT) END AS queue_ns,
        CASE WHEN is_engines
                 THEN nullif(_engine_latency_ns(figures, 'time_to_first_token', duration_ns), 0)
             WHEN NOT may_lack_calls
                 THEN TRY_CAST(coalesce(sent_at_ns, g.first_token_at_ns) - start_ns AS BIGINT) END AS first_token_ns,
        -- SGLang's figure includes the wait in its queue.
        CASE WHEN is_engines AND contains(figures, '"gen_ai.latency.time_in_queue"')
                 THEN _engine_latency_ns(figures, 'time_in_model_prefill', duration_ns)
             WHEN is_engines AND _engine_latency_ns(figures, 'time_in_model_prefill', duration_ns) >= q.queue_ns
                 THEN _engine_latency_ns(figures, 'time_in_model_prefill', duration_ns) - q.queue_ns
             WHEN NOT is_engines AND NOT may_lack_calls THEN all_prefill_ns END AS prefill_ns,
        CASE WHEN is_engines THEN _engine_latency_ns(figures, 'time_in_model_decode', duration_ns)
             WHEN NOT may_lack_calls THEN g.decode_ns END AS decode_ns,
        CASE WHEN is_engines THEN _count_in(figures, 'gen_ai.usage.completion_tokens')
             WHEN NOT may_lack_calls THEN g.tokens END AS tokens,
        CASE WHEN is_engines THEN _count_in(figures, 'gen_ai.usage.prompt_tokens')
             WHEN NOT may_lack_calls THEN g.prompt_tokens END AS prompt_tokens
    FROM answered AS r
    LEFT JOIN generated AS g USING (trace_id_high, trace_id_low, span_id)
    LEFT JOIN first_sends USING (trace_id_high, trace_id_low, span_id)
    LEFT JOIN sglang_queues AS q USING (trace_id_high, trace_id_low, span_id)
    UNION ALL
    -- A call in a span that leads to no request may be part of one that began earlier.
    SELECT
        c.service, c.version, c.host, c.rank, process, trace_id_high, trace_id_low, span_id, 'generate',
        began_ns, took_ns, if(failed, 'error', NULL), 'own call', 1, NULL,
        if(in_span_id IS NULL, prefill_ns, NULL), prefill_ns,
        TRY_CAST(took_ns::HUGEINT - prefill_ns AS BIGINT), tokens, prompt_tokens
    FROM calls AS c WHERE request_id IS NULL
)
FROM found;

CREATE MACRO requests_where(
    service := NULL, version := NULL, host := NULL, rank := NULL, since_ns := NULL, until_ns := NULL
) AS TABLE
SELECT
    f.service, f.version, f.host, f.rank, process,
    _hex(trace_id_high) || _hex(trace_id_low) AS trace_id,
    _hex(span_id) AS span_id,
    name, start_ns, duration_ns, queue_ns, first_token_ns, decode_ns, tokens, prompt_tokens, status,
    prefill_ns
FROM _requests(_read_requests_from(since_ns)) AS f
WHERE _is(f.service, service) AND _is(f.version, version) AND _is(f.host, host) AND _is(f.rank, rank)
  AND _in_time(start_ns, start_ns, since_ns, until_ns);

CREATE VIEW requests AS
SELECT
    service,
    version,
    host,
    rank,
    process,
    -- The request's trace, which `spans_where(trace_id := ...)` takes.
    trace_id,
    -- Its span. For a `generate` outside any request, the marker that has its figures.
    span_id,
    -- The span's name, such as `POST /chat`, or `generate`.
    name,
    -- When the server began on it.
    start_ns,
    -- How long the server took.
    duration_ns,
    -- The time before `generate` was first called, or the wait in an engine's queue.
    queue_ns,
    -- The time from its start until its first token, with queueing and prefill. Where the server's
    -- spans show when it sent that token, until then; otherwise until the model had it.
    first_token_ns,
    -- The time from the first token to the last, added up over its calls of `generate`.
    decode_ns,
    -- The tokens generated. A batch in one call of `generate` counts as its longest sequence.
    tokens,
    -- The tokens in its prompts, counted in the same way.
    prompt_tokens,
    -- `error` if it failed. A span may also say `ok`.
    status,
    -- The model's time before a first token, added up over its calls of `generate`.
    prefill_ns
FROM requests_where();
