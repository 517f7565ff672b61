"""Finding services, operations, traces and dependencies. Rollups say where to look."""

from dataclasses import dataclass
from typing import Any

from gputrail.sinks.query.filters import all_of, has_labels, literal
from gputrail.sinks.query.store import Store
from gputrail.sinks.web.jaeger.traces import COLUMN_TAGS, NO_SERVICE, Json, TraceId, traces

MAX_NAMES = 2000

_SERVICE = f"coalesce(nullif(service, ''), '{NO_SERVICE}')"


@dataclass(frozen=True)
class Search:
    service: str
    operation: str | None
    tags: dict[str, str]
    min_ns: int
    max_ns: int
    since_ns: int
    until_ns: int
    limit: int


def _of_service(service: str) -> str:
    """Data with no service is listed under NO_SERVICE, which a service may also be named."""
    if service == NO_SERVICE:
        return f"({has_labels(service=service)} OR {has_labels(service='')})"
    return has_labels(service=service)


def services(store: Store) -> list[str]:
    rows = store.sql(
        f"""SELECT {_SERVICE} FROM _batches WHERE event_count > 0
            GROUP BY ALL ORDER BY max(arrived_ns) DESC LIMIT {MAX_NAMES}"""
    )
    return sorted(name for (name,) in rows.fetchall())


def operations(store: Store, service: str) -> list[str]:
    rows = store.sql(
        f"""SELECT name FROM _rollups WHERE {_of_service(service)} AND name != ''
            GROUP BY name ORDER BY sum(total_time_ns) DESC, name LIMIT {MAX_NAMES}"""
    )
    return sorted(name for (name,) in rows.fetchall())


def find(store: Store, search: Search) -> list[TraceId]:
    """The traces with the newest executions that match, newest first."""
    node = all_of(_of_service(search.service), has_labels(name=search.operation or None))
    failed = "AND error_count > 0" if search.tags.get("error") == "true" else ""
    windows = store.rows(
        f"""SELECT DISTINCT window_ns, window_ns + _length(window_length_ns) - 1 FROM _rollups
            WHERE {node} {failed}
              AND _in_windows(window_ns, window_length_ns, {search.since_ns}, {search.until_ns + 1})
              AND max_time_ns >= {search.min_ns} AND min_time_ns <= {search.max_ns}
            ORDER BY 2 DESC, 1"""
    )

    tagged = all_of(*(_has_tag(store, key, value) for key, value in search.tags.items()))
    found: dict[TraceId, None] = {}
    count = 1  # of the windows that the next query reads
    while windows and len(found) < search.limit:
        newest, windows = windows[:count], windows[count:]
        count *= 8
        since_ns = max(min(first for first, _ in newest), search.since_ns)
        until_ns = min(newest[0][1], search.until_ns)
        rows = store.sql(
            f"""SELECT trace_id_high, trace_id_low FROM _spans
                WHERE start_ns BETWEEN {since_ns} AND {until_ns} AND {node} AND {tagged}
                  AND duration_ns BETWEEN {search.min_ns} AND {search.max_ns} AND NOT unfinished
                  AND trace_id_low IS NOT NULL AND span_id IS NOT NULL
                GROUP BY ALL ORDER BY max(start_ns) DESC LIMIT {search.limit}"""
        )
        found |= dict.fromkeys(rows.fetchall())
    return list(found)[: search.limit]


def _has_tag(store: Store, key: str, value: str) -> str:
    """Returns a condition for the spans that have this tag, or whose process has it."""
    pointer, wanted = literal("/" + key.replace("~", "~0").replace("/", "~1")), literal(value)
    ways = [f"(attributes->>{pointer}) = {wanted}"]
    if key in COLUMN_TAGS:
        ways.append(f"({COLUMN_TAGS[key]})::VARCHAR = {wanted}")
    # Each resource is parsed once, and not for each of its spans.
    resources = f"""FROM (SELECT DISTINCT resource FROM _batches)
                    WHERE (resource->>{pointer}) = {wanted}"""
    if store.rows(f"{resources} LIMIT 1"):
        ways.append(f"resource IN ({resources})")
    return f"({' OR '.join(ways)})"


def found_traces(store: Store, wanted: Search, max_spans: int) -> list[Any]:
    """The traces that match, which share `max_spans` between them."""
    ids = find(store, wanted)
    return traces(store, ids, max_spans // max(len(ids), 1))


def dependencies(store: Store, since_ns: int, until_ns: int) -> list[Json]:
    """Calls between services. Only applications' own spans cross from one to another."""
    [(count,)] = store.rows(
        f"""SELECT count(DISTINCT {_SERVICE}) FROM _rollups
            WHERE kind = 'span'
              AND _in_windows(window_ns, window_length_ns, {since_ns}, {until_ns + 1})"""
    )
    if count < 2:
        return []
    rows = store.sql(
        f"""WITH calls AS NOT MATERIALIZED (
                SELECT {_SERVICE} AS service, trace_id_high, trace_id_low, span_id, parent_span_id
                FROM _spans WHERE kind = 'span' AND start_ns BETWEEN {since_ns} AND {until_ns}
            )
            SELECT parent.service, child.service, count(*) AS call_count
            FROM calls AS parent JOIN calls AS child USING (trace_id_high, trace_id_low)
            WHERE child.parent_span_id = parent.span_id AND child.service != parent.service
            GROUP BY ALL ORDER BY call_count DESC, 1, 2 LIMIT {MAX_NAMES}"""
    )
    return [
        {"parent": parent, "child": child, "callCount": calls}
        for parent, child, calls in rows.fetchall()
    ]
