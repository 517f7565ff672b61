"""The page's files, and its data under /api/page. Those routes are private, and may change."""

from collections.abc import Callable
from dataclasses import replace
from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import JSONResponse

from gputrail.schemas.errors import QueryError
from gputrail.schemas.models.reports import Basis, Selection
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports import diff
from gputrail.sinks.reports.runs import only_run
from gputrail.sinks.web.page import contents, flame, nodes, timeline
from gputrail.sinks.web.page.gpu_time import gpu_time
from gputrail.sinks.web.page.memory import memory
from gputrail.sinks.web.page.scope import Json, Scope, TimeRange, with_display_names
from gputrail.sinks.web.readers import Readers

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_FRESH = {"Cache-Control": "no-cache"}
_LAST_NS = 2**63 - 1
_PICKERS = diff.Controls(
    per_process="“Per process”", choose_service="under “Service”", service="the service"
)

_Instant = Annotated[int, Query(ge=0, le=_LAST_NS)]


def _scope(
    service: str | None = None,
    version: str | None = None,
    run: str | None = None,
    since: _Instant = 0,
    until: _Instant = _LAST_NS,
) -> Scope:
    if until <= since:
        raise QueryError("the chosen time ends before it begins. Choose another.")
    return Scope(service, version, since, until, run=run)


_Chosen = Annotated[Scope, Depends(_scope)]


def page_router(readers: Readers) -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    routes.include_router(_files())
    routes.include_router(_data(readers), prefix="/api/page")
    return routes


def _files() -> APIRouter:
    routes = APIRouter()
    static = {file.name: file for file in files(__package__).joinpath("static").iterdir()}

    @routes.get("/page/{name}")
    def file(name: str) -> Response:
        media_type = _TYPES.get(name.rpartition(".")[2])
        if name not in static or media_type is None:
            return JSONResponse({"error": "the page has no such file."}, 404)
        return Response(static[name].read_bytes(), headers=_FRESH, media_type=media_type)

    @routes.get("/")
    def index() -> Response:
        return file("index.html")

    return routes


def _data(readers: Readers) -> APIRouter:
    routes = APIRouter()

    def answer(query: Callable[[Store], Any], run: str | None = None) -> Response:
        with readers.store() as store, only_run(store, run):
            found = query(store)
        return JSONResponse(found, headers=_FRESH)

    def answer_over(scope: Scope, query: Callable[[Store, TimeRange], Json]) -> Response:
        def described(store: Store) -> Json:
            time_range = TimeRange.of(store, scope)
            return time_range.describe() | query(store, time_range)

        return answer(described, scope.run)

    @routes.get("/sources")
    def sources() -> Response:
        return answer(contents.sources)

    @routes.get("/runs")
    def runs() -> Response:
        return answer(contents.runs)

    @routes.get("/losses")
    def losses(scope: _Chosen) -> Response:
        return answer(lambda store: contents.losses(store, scope), scope.run)

    @routes.get("/overview")
    def overview(scope: _Chosen) -> Response:
        return answer_over(scope, _overview)

    @routes.get("/node")
    def node(scope: _Chosen, kind: str, name: str) -> Response:
        return answer_over(
            scope, lambda store, time_range: nodes.charts(store, time_range, kind, name)
        )

    @routes.get("/slowest")
    def slowest(scope: _Chosen, kind: str, name: str) -> Response:
        return answer(
            lambda store: nodes.slowest(store, TimeRange.of(store, scope), kind, name), scope.run
        )

    @routes.get("/flame")
    def frames(scope: _Chosen, measure: flame.Measure = "host") -> Response:
        return answer_over(scope, lambda store, time_range: flame.flame(store, time_range, measure))

    @routes.get("/processes")
    def processes(scope: _Chosen) -> Response:
        return answer(lambda store: timeline.processes(store, scope), scope.run)

    @routes.get("/timeline")
    def events(scope: _Chosen, process: str | None = None, around: int | None = None) -> Response:
        return answer(
            lambda store: timeline.events(store, replace(scope, process=process), around), scope.run
        )

    @routes.get("/event")
    def event(
        process: str,
        kind: str,
        name: str,
        start: _Instant,
        duration: Annotated[int, Query(ge=-1, le=_LAST_NS)],
        number: str | None = None,
    ) -> Response:
        wanted = {"process": process, "kind": kind, "name": name, "number": number}
        times = {"start": start, "duration": duration}
        return answer(lambda store: timeline.details(store, wanted | times))

    @routes.get("/diff")
    def compare(a: str, b: str, service: str = "", per: Basis | None = None) -> Response:
        def compared(store: Store) -> Json:
            before, after = (
                diff.side_named(store, name, Selection(service or None)) for name in (a, b)
            )
            found = diff.compare(store, before, after, per, _PICKERS)
            rows = with_display_names(diff.with_verdicts(found.nodes).to_arrow_table().to_pylist())
            return {"basis": found.basis, "summary": found.summary, "nodes": rows}

        return answer(compared)

    return routes


def _overview(store: Store, time_range: TimeRange) -> Json:
    charts = {"gpu": gpu_time(store, time_range), "memory": memory(store, time_range)}
    around = nodes.running(store, time_range) | {
        "processes": contents.processes(store, time_range.scope)
    }
    return nodes.table(store, time_range) | charts | around
