"""The route POST /v1/traces, which follows the OTLP/HTTP specification."""

import asyncio
import json
from collections.abc import Callable

from fastapi import APIRouter, Request, Response
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from gputrail.producers.importers.otlp.wire import CHILD
from gputrail.producers.receiver.body import ENCODINGS, Received, receive, too_large, unpack
from gputrail.schemas.errors import BadRequest, ServerBusy
from gputrail.schemas.store.wire import frame, varint

PATH = "/v1/traces"

_JSON, _PROTOBUF = "application/json", "application/x-protobuf"
_MAX_DECODING, _MAX_WAITING = 2, 64  # requests
_MAX_HELD_BODIES = 8  # of the largest size, in memory at once
_BODY_SECONDS = 30
_RPC_CODES = {401: 16, 403: 7, 413: 8, 503: 14}
_INVALID_ARGUMENT = 3


def _type_of(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def failure(request: Request, status: int, message: str) -> Response:
    """Answer with a google.rpc.Status, as JSON or protobuf like the request."""
    code = _RPC_CODES.get(status, _INVALID_ARGUMENT)
    if _type_of(request) != _PROTOBUF:
        return Response(json.dumps({"code": code, "message": message}), status, media_type=_JSON)
    body = b"\x08" + varint(code) + frame(CHILD, message.encode(errors="replace"))
    return Response(body, status, media_type=_PROTOBUF)


def _success(received: Received, is_json: bool) -> Response:
    if is_json:
        partial = {"rejectedSpans": str(received.refused), "errorMessage": received.remark}
        body = json.dumps({"partialSuccess": partial} if received.remark else {})
        return Response(body, media_type=_JSON)
    reply = ExportTraceServiceResponse()
    if received.remark:
        reply.partial_success.rejected_spans = received.refused
        reply.partial_success.error_message = received.remark.encode(errors="replace").decode()
    return Response(reply.SerializeToString(), media_type=_PROTOBUF)


class Receiver:
    def __init__(self, put: Callable[[list[bytes]], None], max_body_bytes: int) -> None:
        """`put` returns when the messages are in the spool."""
        self.received_spans = self.refused_spans = 0
        self._put, self._max_bytes = put, max_body_bytes
        self._decoding = asyncio.Semaphore(_MAX_DECODING)
        self._waiting = asyncio.Semaphore(_MAX_WAITING)
        self._held_bytes = 0

        self.router = APIRouter(tags=["OTLP"])
        described = {"required": True, "content": {_PROTOBUF: {}, _JSON: {}}}
        self.router.post(
            PATH,
            name="export_traces",
            openapi_extra={"requestBody": described},
            responses={
                200: {"description": "They are in the spool, but for those in partialSuccess."},
                400: {"description": "The body is not OTLP. Nothing was stored."},
                413: {"description": "The body is too large, unpacked."},
                503: {"description": "The spool is full or unwritable. Send it again."},
            },
        )(self._export)

    async def _export(self, request: Request) -> Response:
        """Take an ExportTraceServiceRequest."""
        if _type_of(request) not in (_JSON, _PROTOBUF):
            raise BadRequest(415, f"the Content-Type must be {_PROTOBUF} or {_JSON}.")
        encoding = request.headers.get("content-encoding", "").strip().lower() or "identity"
        if encoding not in ENCODINGS:
            raise BadRequest(415, f"the Content-Encoding must be one of {', '.join(ENCODINGS)}.")
        is_json = _type_of(request) == _JSON

        body = bytearray()
        try:
            await self._read(request, body)
            if self._waiting.locked():
                raise ServerBusy("the receiver is busy. Send again later.")
            async with self._waiting, self._decoding:
                received = await asyncio.to_thread(self._store, bytes(body), encoding, is_json)
        finally:
            self._held_bytes -= len(body)
        self.received_spans += received.kept
        self.refused_spans += received.refused
        return _success(received, is_json)

    async def _read(self, request: Request, body: bytearray) -> None:
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._held_bytes += len(chunk)
                    if len(body) > self._max_bytes:
                        raise too_large(self._max_bytes)
                    if self._held_bytes > _MAX_HELD_BODIES * self._max_bytes:
                        raise ServerBusy("the receiver is busy. Send again later.")
        except TimeoutError:
            raise ServerBusy(
                f"the body did not arrive in {_BODY_SECONDS} s. Send it again."
            ) from None

    def _store(self, body: bytes, encoding: str, is_json: bool) -> Received:
        received = receive(unpack(body, encoding, self._max_bytes), is_json)
        if received.messages:
            self._put(received.messages)
        return received
