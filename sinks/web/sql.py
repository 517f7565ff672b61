"""POST /api/sql."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gputrail.schemas.errors import BadRequest, Busy, QueryError
from gputrail.schemas.settings import Settings
from gputrail.sinks.web.readers import Readers
from gputrail.sinks.web.sandbox import Answer, Sandbox
from gputrail.sinks.web.sandboxed import Job

_MAX_BODY_BYTES = 1 << 20
_MAX_WAITING = 16
_TYPES = {
    "json": "application/json",
    "csv": "text/csv",
    "arrow": "application/vnd.apache.arrow.stream",
}


class Query(BaseModel):
    model_config = ConfigDict(extra="forbid")

    query: str = Field(description="One SELECT over the views.")
    format: Literal["json", "csv", "arrow"] | None = Field(
        None, description="By default the first of them that the Accept header names, or json."
    )
    limit: int | None = Field(
        None, ge=0, description="Give only the first rows, and `Gputrail-Truncated` if more exist."
    )


def _parse(body: bytes) -> Query:
    try:
        return Query.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        where = "".join(f"{part}: " for part in problem["loc"])
        raise QueryError(
            f'send JSON such as {{"query": "from node_stats"}} ({where}{problem["msg"]}).'
        ) from None


def _accepted(header: str) -> str:
    named = [form for form, type_ in _TYPES.items() if type_ in header]
    return min(named, key=lambda form: header.index(_TYPES[form]), default="json")


def router(readers: Readers, sandbox: Sandbox, settings: Settings) -> APIRouter:
    routes = APIRouter(tags=["SQL"])
    # Threads of its own, so that queries which wait do not keep the other routes waiting.
    threads, places = ThreadPoolExecutor(_MAX_WAITING), asyncio.Semaphore(_MAX_WAITING)

    def run(asked: Query, form: str) -> Answer:
        with readers.store() as store:
            files = {kind.value: paths for kind, paths in store.latest_files().items()}
        most = settings.http_query_rows
        may_truncate = asked.limit is not None
        job = Job(
            asked.query,
            form,
            most if asked.limit is None else min(asked.limit, most),
            may_truncate,
            settings.http_query_seconds,
            settings.http_query_bytes,
            str(settings.store.resolve()),
            files,
            {"comm_kernels": settings.comm_kernels, "compute_kernels": settings.compute_kernels},
        )
        return sandbox.run(job)

    described = {"application/json": {"schema": Query.model_json_schema()}}

    @routes.post(
        "/api/sql",
        openapi_extra={"requestBody": {"required": True, "content": described}},
        responses={
            200: {"content": {type_: {} for type_ in _TYPES.values()}},
            400: {"description": "The query was refused, failed, or passed a limit."},
        },
    )
    async def sql(request: Request) -> Response:
        """Run one SELECT. JSON is an array of objects, with exact integers."""
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > _MAX_BODY_BYTES:
                raise BadRequest(413, "the query is over 1 MB.")
        asked = _parse(bytes(body))
        form = asked.format or _accepted(request.headers.get("accept", ""))
        if places.locked():
            raise Busy("the server is busy with other SQL. Try again.")
        async with places:
            found = await asyncio.wrap_future(threads.submit(run, asked, form))
        headers = {"Gputrail-Truncated": "true"} if found.truncated else None
        return Response(found.body, headers=headers, media_type=_TYPES[form])

    return routes
