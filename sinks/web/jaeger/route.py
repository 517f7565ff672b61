"""Jaeger's query API, as Grafana's data source calls it."""

import json
import re
import time
from collections.abc import Callable
from fractions import Fraction
from typing import Annotated

from fastapi import APIRouter, Query, Response

from gputrail.schemas.errors import GputrailError, QueryError
from gputrail.sinks.web.jaeger import search
from gputrail.sinks.web.jaeger.traces import TraceId, traces
from gputrail.sinks.web.readers import Readers

DEFAULT_TRACES = 20
MAX_TRACES = 500
MAX_SPANS_IN_TRACE = 10_000
# Grafana lists only each trace's first span, and asks again for the one that is opened.
MAX_SPANS_IN_SEARCH = 2000

_MAX_TAGS = 32
_MAX_NS = 2**63 - 1
_UNIT_NS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_DURATION_PART = r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})(ns|us|ms|s|m|h)"


class _NotFound(QueryError):
    pass


def _integer(name: str, text: str, default: int, scale: int = 1) -> int:
    if not text:
        return default
    if not re.fullmatch("[0-9]{1,30}", text):
        raise QueryError(f"{name} must be a whole number that is not negative, not {text!r}.")
    return min(int(text) * scale, _MAX_NS)


def _duration_ns(name: str, text: str) -> int:
    """Parses a duration in Go's syntax. An empty one is 0."""
    plain = re.sub("[\u00b5\u03bc]", "u", text.strip())
    if not re.fullmatch(f"0|(?:{_DURATION_PART})*", plain):
        raise QueryError(f"{name} is not a duration: {text!r}. Write it like 500us, 1.5ms or 2s.")
    parts = re.findall(_DURATION_PART, plain)
    return min(int(sum(Fraction(count) * _UNIT_NS[unit] for count, unit in parts)), _MAX_NS)


def _tags(as_json: str, pairs: list[str]) -> dict[str, str]:
    try:
        tags = json.loads(as_json or "{}") | dict(pair.split(":", 1) for pair in pairs)
        "".join([*tags, *tags.values()]).encode()  # raises unless each is valid text
    except (ValueError, TypeError, RecursionError):
        raise QueryError(
            'tags must be a JSON object of strings, like {"error":"true"}, and tag like error:true.'
        ) from None
    if len(tags) > _MAX_TAGS:
        raise QueryError(f"a search takes at most {_MAX_TAGS} tags.")
    return dict(tags)


def _trace_id(text: str) -> TraceId:
    if not re.fullmatch("[0-9a-fA-F]{1,32}", text):
        raise QueryError(f"{text!r} is not a trace id, which is up to 32 hex digits.")
    both = int(text, 16).to_bytes(16)
    return int.from_bytes(both[:8], signed=True), int.from_bytes(both[8:], signed=True)


def jaeger_router(readers: Readers) -> APIRouter:
    routes = APIRouter(prefix="/api", tags=["Jaeger"])

    def answer(ask: Callable[[], bytes], counted: bool = False) -> Response:
        """A trace is megabytes of JSON, so the reader's text is passed on and not parsed."""
        data, total, errors, code = b"null", 0, None, 200
        try:
            data = ask()
            total = len(json.loads(data)) if counted else 0
        except GputrailError as error:
            code = 400 if isinstance(error, QueryError) else 503
            if isinstance(error, _NotFound):
                code = 404
            errors = [{"code": code, "msg": str(error)}]
        rest = json.dumps({"total": total, "limit": 0, "offset": 0, "errors": errors}).encode()
        return Response(b'{"data":' + data + b"," + rest[1:], code, media_type="application/json")

    @routes.get("/services")
    def services() -> Response:
        """The services that have spans."""
        return answer(lambda: readers.ask(search.services), counted=True)

    @routes.get("/services/{service:path}/operations")
    def operations(service: str) -> Response:
        """The names of a service's nodes."""
        return answer(lambda: readers.ask(search.operations, service), counted=True)

    @routes.get("/traces")
    def search_traces(
        service: str = "",
        operation: str = "",
        tags: Annotated[str, Query(description="A JSON object of strings.")] = "",
        tag: Annotated[list[str] | None, Query(description="key:value")] = None,
        shortest: Annotated[str, Query(alias="minDuration", description="Like 1.5ms.")] = "",
        longest: Annotated[str, Query(alias="maxDuration")] = "",
        start: Annotated[str, Query(description="Microseconds since the epoch.")] = "",
        end: str = "",
        limit: str = "",
    ) -> Response:
        """The newest traces in which one execution matches all of these."""

        def ask() -> bytes:
            if not service:
                raise QueryError("parameter 'service' is required")
            wanted = search.Search(
                service,
                operation,
                _tags(tags, tag or []),
                _duration_ns("minDuration", shortest),
                _duration_ns("maxDuration", longest) or _MAX_NS,
                _integer("start", start, 0, 1000),
                min(_integer("end", end, _MAX_NS, 1000) + 999, _MAX_NS),
                min(_integer("limit", limit, 0) or DEFAULT_TRACES, MAX_TRACES),
            )
            if wanted.min_ns > wanted.max_ns:
                raise QueryError("'maxDuration' should be greater than 'minDuration'")
            return readers.ask(search.found_traces, wanted, MAX_SPANS_IN_SEARCH)

        return answer(ask)

    @routes.get("/traces/{trace_id}")
    def trace(trace_id: str) -> Response:
        """One trace, by its id in hex."""

        def ask() -> bytes:
            found = readers.ask(traces, [_trace_id(trace_id.strip())], MAX_SPANS_IN_TRACE)
            if found == b"[]":
                raise _NotFound("trace not found")
            return found

        return answer(ask)

    @routes.get("/dependencies")
    def dependencies(
        end: Annotated[str, Query(alias="endTs", description="Milliseconds since the epoch.")] = "",
        lookback: Annotated[str, Query(description="Milliseconds; by default a day.")] = "",
    ) -> Response:
        """How often each service called another."""

        def ask() -> bytes:
            until_ns = _integer("endTs", end, time.time_ns(), 10**6)
            since_ns = until_ns - _integer("lookback", lookback, 24 * _UNIT_NS["h"], 10**6)
            return readers.ask(search.dependencies, max(since_ns, 0), until_ns)

        return answer(ask)

    return routes
