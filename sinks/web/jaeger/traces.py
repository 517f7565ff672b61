"""Stored spans in the form that Jaeger's query API gives them."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.caveats import WHY_FOLDED

# A trace's id, as it is stored: two signed halves.
TraceId = tuple[int, int]
Json = dict[str, Any]
_Parents = dict[int, int | None]  # by span id

# OpenTelemetry's name for a service that has none.
NO_SERVICE = "unknown_service"

# Each tag that is a column, and its value. A search may name any of them.
COLUMN_TAGS = {
    **{
        f"gputrail.{name}": name
        for name in (
            *("kind", "path", "duration_ns", "self_ns", "device", "stream", "step", "bytes"),
            *("flops", "cache_misses", "short_name", "grid", "block", "correlation_id"),
        )
    },
    "gputrail.start_ns": "start_ns::VARCHAR",  # a browser would round the number
    "gputrail.unfinished": "nullif(unfinished, false)",
    "thread.id": "thread_id",
    "thread.name": "thread_name",
    "span.kind": "span_kind",
    "error": "nullif(status = 'error', false)",
    "otel.status_description": "status_message",
}

# Each generation of parents that are shorter than their children takes a scan.
_MAX_GENERATIONS = 64

_TYPES = {bool: "bool", int: "int64", float: "float64", str: "string"}

_COLUMNS = f"""
    trace_id_high, trace_id_low, start_ns, duration_ns, service, resource, span_id, parent_span_id,
    name, attributes, events, links, {", ".join(COLUMN_TAGS.values())}"""
_IN_ORDER = "ORDER BY start_ns, duration_ns DESC"

_CHOSEN = """_spans SEMI JOIN (
    SELECT id[1] AS trace_id_high, id[2] AS trace_id_low, id[3] AS span_id
    FROM (SELECT unnest($chosen::JSON::BIGINT[][]) AS id)
) USING (trace_id_high, trace_id_low, span_id)"""

# The traces that overlap a time in which executions were folded, or that contain a summary.
_PARTLY_FOLDED = """
    WITH parts AS (
        SELECT
            trace_id_high, trace_id_low, process, min(step) AS from_step, max(step) AS to_step,
            min(start_ns) AS from_ns, max(start_ns + coalesce(duration_ns, 0)) AS to_ns
        FROM _spans SEMI JOIN _folded USING (process) WHERE {wanted} GROUP BY ALL
    )
    SELECT trace_id_high, trace_id_low
    FROM parts
    JOIN _folded_intervals(NULL, NULL, NULL, NULL, {since_ns}, {until_ns}) USING (process)
    WHERE if(by_step, first <= to_step AND last >= from_step, first <= to_ns AND last >= from_ns)
    UNION
    SELECT trace_id_high, trace_id_low
    FROM parts JOIN _summaries(NULL, NULL, NULL, NULL, {since_ns}, {until_ns}) USING (process)
    WHERE is_lacking AND start_ns >= from_ns AND end_ns <= to_ns"""

_FOLDED_WARNING = (
    "Spans of this trace, parents too, may be missing: its process folded executions at this time, "
    f"{WHY_FOLDED}. The `folded` view has their totals."
)


class _Found(NamedTuple):
    rows: list[Any]  # of _COLUMNS
    sizes: dict[TraceId, int]  # with the spans that were left out
    since_ns: int
    until_ns: int


def hex_id(*halves: int) -> str:
    return "".join(f"{half % 2**64:016x}" for half in halves)


def traces(store: Store, ids: Sequence[TraceId], max_spans: int) -> list[Json]:
    """Returns those that exist. A trace that is cut keeps its root, longest spans and parents."""
    if not ids:
        return []
    lows = [low for _, low in ids]
    # Row groups are skipped by the first condition.
    wanted = f"""
        trace_id_low BETWEEN {min(lows)} AND {max(lows)}
        AND trace_id_low IN ({", ".join(map(str, lows))})
        AND trace_id_high IN ({", ".join(str(high) for high, _ in ids)})"""
    wanted += " AND start_ns IS NOT NULL AND span_id IS NOT NULL"
    # A single trace is usually small, and then one pass over the files is enough.
    found = _all_spans(store, wanted, ids[0], max_spans) if len(ids) == 1 else None
    found = found or _longest_spans(store, wanted, ids, max_spans)
    if not found.rows:
        return []
    by_trace: dict[TraceId, list[tuple[Any, ...]]] = {id_: [] for id_ in ids}
    for row in found.rows:
        by_trace[row[:2]].append(row[2:])
    wanted += f" AND start_ns BETWEEN {found.since_ns} AND {found.until_ns - 1}"
    partly_folded = _partly_folded(store, wanted, found.since_ns, found.until_ns)
    return [
        _trace(hex_id(*id_), own, found.sizes[id_], id_ in partly_folded)
        for id_, own in by_trace.items()
        if own
    ]


def _all_spans(store: Store, wanted: str, id_: TraceId, max_spans: int) -> _Found | None:
    """Returns None if the trace has over `max_spans`."""
    rows = store.rows(
        f"SELECT {_COLUMNS} FROM (FROM _spans WHERE {wanted} LIMIT {max_spans + 1}) {_IN_ORDER}"
    )
    if len(rows) > max_spans:
        return None
    times = [row[2:4] for row in rows] or [(0, 0)]
    last_ns = max(start_ns + (duration_ns or 0) for start_ns, duration_ns in times)
    return _Found(rows, {id_: len(rows)}, times[0][0], last_ns + 1)


def _longest_spans(store: Store, wanted: str, ids: Sequence[TraceId], max_spans: int) -> _Found:
    # One range around a whole job makes a trace of millions, which must not be sorted.
    found = store.rows(
        f"""SELECT trace_id_high, trace_id_low, count(*), min(start_ns), max(start_ns),
                   max_by([span_id, parent_span_id], coalesce(duration_ns, -1), {max_spans}),
                   max_by(span_id, coalesce(duration_ns, -1)) FILTER (parent_span_id IS NULL),
                   max(start_ns + coalesce(duration_ns, 0))
            FROM _spans WHERE {wanted} GROUP BY ALL"""
    )
    sizes = {(high, low): size for high, low, size, *_ in found if (high, low) in ids}
    if not sizes:
        return _Found([], {}, 0, 0)
    since_ns = min(row[3] for row in found)
    wanted += f" AND start_ns BETWEEN {since_ns} AND {max(row[4] for row in found)}"
    longest = {
        row[:2]: ({} if row[6] is None else {row[6]: None}) | dict(row[5])
        for row in found
        if row[:2] in sizes
    }
    cut = {id_: spans for id_, spans in longest.items() if sizes[id_] > max_spans}
    parents = _ancestry(store, wanted, cut)
    chosen = [
        (*id_, span_id)
        for id_, spans in longest.items()
        for span_id in (_parents_first(spans, parents[id_])[:max_spans] if id_ in cut else spans)
    ]
    rows = store.rows(
        f"""SELECT {_COLUMNS} FROM {_CHOSEN} WHERE {wanted} {_IN_ORDER}
            LIMIT {sum(min(size, max_spans) for size in sizes.values())}""",
        {"chosen": json.dumps(chosen)},
    )
    return _Found(rows, sizes, since_ns, max(row[7] for row in found) + 1)


def _partly_folded(store: Store, wanted: str, since_ns: int, until_ns: int) -> set[TraceId]:
    around = f"end_ns >= {since_ns} AND start_ns < {until_ns}"
    if not store.rows(f"SELECT 1 FROM _folded WHERE {around} LIMIT 1"):
        return set()
    query = _PARTLY_FOLDED.format(wanted=wanted, since_ns=since_ns, until_ns=until_ns)
    return set(store.rows(query))


def _ancestry(store: Store, wanted: str, spans: dict[TraceId, _Parents]) -> dict[TraceId, _Parents]:
    """Adds these spans' ancestors, which may be shorter than they are, as a launch often is."""
    known = {id_: dict(own) for id_, own in spans.items()}
    unseen = {(*id_, parent) for id_, own in known.items() for parent in own.values()}
    for _ in range(_MAX_GENERATIONS):
        missing = [ids for ids in unseen if ids[2] and ids[2] not in known[ids[:2]]]
        if not missing:
            break
        rows = store.rows(
            f"""SELECT trace_id_high, trace_id_low, span_id, any_value(parent_span_id)
                FROM {_CHOSEN} WHERE {wanted} GROUP BY ALL""",
            {"chosen": json.dumps(missing)},
        )
        for high, low, span_id, parent in rows:
            known[high, low][span_id] = parent
        unseen = {(high, low, parent) for high, low, _, parent in rows}
    return known


def _parents_first(spans: Iterable[int], parents: _Parents) -> list[int]:
    """Puts each span after its ancestors, so that a cut anywhere leaves no orphan."""
    ordered: dict[int, None] = {}
    for span_id in spans:
        chain: dict[int, None] = {}
        at: int | None = span_id
        while at is not None and at in parents and at not in ordered and at not in chain:
            chain[at] = None
            at = parents[at]
        ordered |= dict.fromkeys(reversed(chain))
    return list(ordered)


def _trace(trace_id: str, rows: list[tuple[Any, ...]], size: int, is_partly_folded: bool) -> Json:
    numbers: dict[tuple[str | None, str | None], str] = {}
    spans = [
        _span(trace_id, numbers.setdefault(row[2:4], f"p{len(numbers) + 1}"), *row[:2], *row[4:])
        for row in rows
    ]
    processes = {}
    for (service, resource), number in numbers.items():
        attributes = json.loads(resource or "{}")
        attributes.pop("service.name", None)
        processes[number] = {"serviceName": service or NO_SERVICE, "tags": _tags(attributes)}
    warnings = [_FOLDED_WARNING] if is_partly_folded else []
    if size > len(spans):
        warnings.append(
            f"Only {len(spans):,} of this trace's {size:,} spans are here: the longest, and their "
            "parents. The `spans` view has them all."
        )
    spans[0]["warnings"] = shown = warnings or None  # Grafana shows a span's, and not the trace's
    return {"traceID": trace_id, "spans": spans, "processes": processes, "warnings": shown}


def _span(
    trace_id: str,
    process: str,
    start_ns: int,
    duration_ns: int | None,
    span_id: int,
    parent: int | None,
    name: str | None,
    attributes: str | None,
    events: str | None,
    links: str | None,
    *columns: object,
) -> Json:
    references = [("CHILD_OF", trace_id, hex_id(parent))] if parent else []
    for link in json.loads(links) if links else ():
        if link.get("trace_id") and link.get("span_id"):
            references.append(("FOLLOWS_FROM", link["trace_id"], link["span_id"]))
    tags = json.loads(attributes) if attributes else {}
    tags |= {
        key: value for key, value in zip(COLUMN_TAGS, columns, strict=True) if value is not None
    }
    return {
        "traceID": trace_id,
        "spanID": hex_id(span_id),
        "operationName": name or "",
        "references": [
            {"refType": type_, "traceID": trace, "spanID": span}
            for type_, trace, span in references
        ],
        "startTime": start_ns // 1000,
        # Both ends are rounded alike, so that a span stays inside its parent.
        "duration": (start_ns + (duration_ns or 0)) // 1000 - start_ns // 1000,
        "tags": _tags(tags),
        "logs": [
            {
                "timestamp": min(int(event.get("time_ns") or start_ns), 2**63 - 1) // 1000,
                "fields": _tags({"event": event.get("name")} | (event.get("attributes") or {})),
            }
            for event in (json.loads(events) if events else ())
        ],
        "processID": process,
        "warnings": None,
    }


def _tags(attributes: Json) -> list[Json]:
    tags = []
    for key, value in attributes.items():
        type_ = _TYPES.get(type(value))
        if type_ is None or (type_ in ("int64", "float64") and not abs(value) < 2**53):
            type_, value = "string", json.dumps(value, ensure_ascii=False)
        tags.append({"key": key, "type": type_, "value": value})
    return tags
