"""Cuts a round into chunks that the stages can take in bounded memory.

A message's length does not say what it takes: two bytes can be a span, and six a ledger row.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gputrail.pipeline.source import Message, Reject
from gputrail.schemas.store.losses import Loss
from gputrail.schemas.store.wire import read_varint

CHUNK_BYTES = 16 << 20
CHUNK_BATCHES = 10_000
CHUNK_SPANS = 1_000_000

# A message is taken whole, so one that passes any of these is set aside.
MAX_MESSAGE_BYTES = 32 << 20
MAX_MESSAGE_BATCHES = 100_000
MAX_MESSAGE_SPANS = 1_000_000

# Protobuf's wire types, and the tags of OTLP's fields.
_VARINT, _WITH_LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 3: 0, 4: 0, 5: 4}
_RESOURCE_SPANS, _SCOPE_SPANS, _SPAN, _SCHEMA_URL = 0x0A, 0x12, 0x12, 0x1A


@dataclass
class _Size:
    size_bytes: int = 0
    batches: int = 0
    spans: int = 0  # it may be too high, but not past MAX_MESSAGE_SPANS for one message

    def add(self, other: "_Size") -> None:
        self.size_bytes += other.size_bytes
        self.batches += other.batches
        self.spans += other.spans

    def fills_a_chunk(self) -> bool:
        return (
            self.size_bytes >= CHUNK_BYTES
            or self.batches >= CHUNK_BATCHES
            or self.spans >= CHUNK_SPANS
        )

    def excess(self) -> str | None:
        """Says why a message of this size is too large, or returns None if it is not."""
        if self.size_bytes > MAX_MESSAGE_BYTES:
            return f"it takes over {MAX_MESSAGE_BYTES >> 20} MB"
        if self.batches > MAX_MESSAGE_BATCHES:
            return f"it has over {MAX_MESSAGE_BATCHES:,} resources"
        if self.spans > MAX_MESSAGE_SPANS:
            return f"it has over {MAX_MESSAGE_SPANS:,} spans and scopes"
        return None


def chunks(items: Iterator[Message | Reject]) -> Iterator[list[Message | Reject]]:
    chunk: list[Message | Reject] = []
    total = _Size()
    for item in items:
        size = _measure(item.payload) if isinstance(item, Message) else None
        if size and (excess := size.excess()):
            item, size = Reject(Loss.TOO_LARGE, item.origin, excess, item.payload), None
        size = size or _Size(len(item.payload or b""), batches=1)
        if chunk and size.fills_a_chunk():
            yield chunk
            chunk, total = [], _Size()
        chunk.append(item)
        total.add(size)
        if total.fills_a_chunk():
            yield chunk
            chunk, total = [], _Size()
    if chunk:
        yield chunk


def _measure(payload: bytes) -> _Size:
    """Counts up to the first limit. Spans are counted one by one only if they may be too many."""
    # Each scope and span begins with its tag. The top bit is set if that is padded to two bytes.
    at_most = int(np.count_nonzero(np.frombuffer(payload, np.uint8) & 0x7F == _SPAN))
    must_count = at_most > MAX_MESSAGE_SPANS
    size = _Size(len(payload), spans=0 if must_count else at_most)
    for tag, batch in _fields(memoryview(payload)):
        if size.excess():
            break
        if tag != _RESOURCE_SPANS:
            continue
        size.batches += 1
        scopes = url_bytes = 0
        for tag, field in _fields(batch):
            if tag == _SCHEMA_URL:
                url_bytes = len(field)
            elif tag == _SCOPE_SPANS:
                scopes += 1
                if must_count:
                    size.spans += 1 + sum(inner == _SPAN for inner, _ in _fields(field))
        size.size_bytes += scopes * url_bytes  # each scope is stored with a copy
    size.batches = max(size.batches, 1)  # one that is rejected gets a row too
    return size


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yields the tag and content of each field that has a length, until the bytes are invalid."""
    at = 0
    try:
        while at < len(message):
            tag, at = read_varint(message, at)
            if tag & 7 == _WITH_LENGTH:
                length, at = read_varint(message, at)
                yield tag, message[at : at + length]
                at += length
            elif tag & 7 == _VARINT:
                _, at = read_varint(message, at)
            else:
                at += _FIXED_BYTES[tag & 7]
    except (LookupError, ValueError):  # the decoder will say what is wrong with it
        return
