"""POST /api/sql."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.types import Receive, Scope, Send

from gputrail.schemas.config.settings import Settings
from gputrail.schemas.errors import BadRequest, QueryError, ServerBusy
from gputrail.schemas.models.reports import KernelRules
from gputrail.schemas.store.rows import RowKind
from gputrail.sinks.storage.delta_reader import DeltaReader
from gputrail.sinks.web.children import Answer, Children
from gputrail.sinks.web.sql.sandboxed import Job

_MAX_BODY_BYTES = 1 << 20
_MAX_WAITING = 16
_CHUNK_BYTES = 256 << 10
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


def _parse(body: bytearray) -> Query:
    try:
        return Query.model_validate_json(body.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise QueryError(f"send JSON in UTF-8 ({error}).") from None
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        where = "".join(f"{part}: " for part in problem["loc"])
        raise QueryError(
            f'send JSON such as {{"query": "from node_stats"}} ({where}{problem["msg"]}).'
        ) from None


def _accepted(header: str) -> str:
    named = [form for form, type_ in _TYPES.items() if type_ in header]
    return min(named, key=lambda form: header.index(_TYPES[form]), default="json")


class _Reply(Response):
    """A reply that holds its query's slot until the client has read it, or the time is up."""

    def __init__(self, found: Answer, form: str, seconds: float, done: Callable[[], None]) -> None:
        headers = {"Gputrail-Truncated": "true"} if found.truncated else None
        super().__init__(found.body, headers=headers, media_type=_TYPES[form])
        self._seconds, self._done = seconds, done

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._seconds):
                    start = {"status": self.status_code, "headers": self.raw_headers}
                    await send({"type": "http.response.start"} | start)
                    for at in range(0, len(self.body), _CHUNK_BYTES):
                        part = {"body": self.body[at : at + _CHUNK_BYTES], "more_body": True}
                        await send({"type": "http.response.body"} | part)
                    await send({"type": "http.response.body"})
        finally:
            self._done()


def sql_router(sandbox: Children, settings: Settings) -> APIRouter:
    routes = APIRouter(tags=["SQL"])
    # It has threads of its own, so that waiting queries do not hold up the other routes.
    threads, slots = ThreadPoolExecutor(_MAX_WAITING), asyncio.Semaphore(_MAX_WAITING)
    store, refreshing = DeltaReader(settings.store), threading.Lock()

    def run(asked: Query, form: str, abandoned: threading.Event) -> Answer:
        with refreshing:
            store.refresh()
            files = {kind: store.files(kind) for kind in RowKind}
        most = settings.http_query_rows
        may_truncate = asked.limit is not None
        job = Job(
            asked.query,
            form,
            most if asked.limit is None else min(asked.limit, most),
            may_truncate,
            str(settings.store.resolve()),
            files,
            KernelRules(settings.comm_kernels, settings.compute_kernels),
        )
        return sandbox.run(job, abandoned)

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
        asked = _parse(body)
        form = asked.format or _accepted(request.headers.get("accept", ""))
        if slots.locked():
            raise ServerBusy("the server is busy with other SQL. Try again.")
        await slots.acquire()
        abandoned = threading.Event()
        try:
            running = asyncio.wrap_future(threads.submit(run, asked, form, abandoned))
            while not (await asyncio.wait([running], timeout=0.1))[0]:
                if await request.is_disconnected():
                    abandoned.set()
            return _Reply(running.result(), form, settings.http_query_seconds, slots.release)
        except BaseException:
            abandoned.set()
            slots.release()
            raise

    return routes
