"""A request's body, as messages that the spool and Kafka can take."""

import codecs
import gzip
import io
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import zstandard

from gputrail.producers.importers.otlp import json_reader as otlp_json
from gputrail.producers.importers.otlp import protobuf_reader as otlp_protobuf
from gputrail.producers.importers.otlp.batches import Batch, Skipped, pack
from gputrail.schemas import native
from gputrail.schemas.errors import BadRequest, TraceFileError

ENCODINGS = ("identity", "gzip", "deflate", "zstd")

# With their framing, these two stay within a message that Kafka takes.
_MAX_RESOURCE_BYTES = 90_000
_SPAN_BYTES = 900_000
# Tiny ones cost far more than their bytes.
_MOST = {"span": 200_000, "resource or scope": 50_000}


@dataclass(frozen=True)
class Received:
    messages: list[bytes]
    kept: int
    refused: int
    remark: str


def too_large(max_bytes: int) -> BadRequest:
    return BadRequest(
        413,
        f"the body is over {max_bytes:,} bytes, unpacked. Send smaller batches, or raise "
        "--body-bytes.",
    )


def unpack(body: bytes, encoding: str, max_bytes: int) -> bytes:
    whole = True
    try:
        if encoding == "gzip":
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(max_bytes + 1)
        elif encoding == "deflate":
            unpacker = zlib.decompressobj()
            body, whole = unpacker.decompress(body, max_bytes + 1), unpacker.eof
        elif encoding == "zstd":
            body, whole = _unpack_zstd(body, max_bytes)
    except (EOFError, OSError, zlib.error, zstandard.ZstdError) as error:
        raise BadRequest(400, f"the body is not whole {encoding} data ({error}).") from None
    if len(body) > max_bytes:
        raise too_large(max_bytes)
    if not whole:
        raise BadRequest(400, f"the body is not whole {encoding} data.")
    return body


def _unpack_zstd(body: bytes, max_bytes: int) -> tuple[bytes, bool]:
    step = 512  # which unpacks into 16 MB at most
    start = zstandard.ZstdDecompressor().decompressobj
    unpacker, unpacked = start(), bytearray()
    for at in range(0, len(body), step):
        packed = body[at : at + step]
        while packed and len(unpacked) <= max_bytes:
            unpacker = start() if unpacker.eof else unpacker
            unpacked += unpacker.decompress(packed)
            packed = unpacker.unused_data
    return bytes(unpacked), unpacker.eof


def receive(body: bytes, is_json: bool) -> Received:
    """The same body always gives the same messages, by which the ledger knows a repeat."""
    counts: Counter[str] = Counter()

    def count(what: str, how_many: int = 1) -> None:
        counts[what] += how_many
        if counts[what] > _MOST[what]:
            raise BadRequest(413, f"it has over {_MOST[what]:,} ({what}). Send smaller batches.")

    if not is_json and 0 < len(body) <= native.MAX_MESSAGE_BYTES:
        spans, columns, batches, errors, _ = native.decode((body,))
        resources = columns["resource"][3]
        if not errors and resources and memoryview(resources[2]).nbytes <= _MAX_RESOURCE_BYTES:
            count("span", spans)
            count("resource or scope", len(batches))
            return Received([body] if batches else [], spans, 0, "")

    skipped = Skipped()
    if is_json:
        read = otlp_json.read_batches(
            io.BytesIO(body.removeprefix(codecs.BOM_UTF8)), skipped, count
        )
    else:
        read = otlp_protobuf.read_request(body, skipped, count)
    try:
        messages = list(pack(_fitting(read, skipped), {}, skipped, size=_SPAN_BYTES))
    except TraceFileError as error:
        raise BadRequest(400, str(error)) from None
    remark = "; ".join(skipped.sentences())
    if skipped.cut_off:
        raise BadRequest(400, "the body ends in the middle. Nothing was stored.")
    if skipped.first_damage:
        raise BadRequest(400, f"the body is not OTLP ({skipped.first_damage}). Nothing was stored.")
    return Received(messages, skipped.kept, skipped.bad, remark)


def _fitting(batches: Iterable[Batch], skipped: Skipped) -> Iterator[Batch]:
    for batch in batches:
        has_room = len(batch.owner) + len(batch.schema_url) <= _MAX_RESOURCE_BYTES
        for group in batch.groups:
            room = has_room * _SPAN_BYTES - len(group.owner) - len(group.schema_url)
            kept = [span for span in group.spans if len(span) <= room]
            why = f"it is over {_SPAN_BYTES:,} bytes, or its resource over {_MAX_RESOURCE_BYTES:,}"
            skipped.bad_spans(len(group.spans) - len(kept), "that is too large", why)
            group.spans = kept
        yield batch
