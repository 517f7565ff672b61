"""Walks OTLP's protobuf form down to its spans, which pass on byte for byte."""

import re
from collections.abc import Iterator
from typing import BinaryIO

from gputrail.producers.importers.otlp.batches import (
    MAX_SPAN_BYTES,
    Batch,
    Count,
    Group,
    Skipped,
    too_large,
)
from gputrail.producers.importers.otlp.wire import CHILD, FIRST, OLD_CHILD, SCHEMA_URL, fields
from gputrail.schemas import native
from gputrail.schemas.store.wire import frame, read_varint

_CHUNK_BYTES = 1 << 20
_PREFIX_BYTES = 4
_CHECKED_AT_ONCE = 256

# All signals have the same envelope, and differ only in the tags of their records.
_SPAN_TAGS = {0x39, 0x41}  # its two times
_LOG_TAGS = {0x09, 0x10, 0x32, 0x45, 0x59}  # its two times, severity, attributes and flags
_METRIC_NAME = re.compile(rb"[A-Za-z][\w./:-]*")


def has_its_shape(head: bytes) -> bool:
    """Whether the first resource is laid out as OTLP's are, as far as `head` goes."""
    try:
        entry = next(fields(head if _is_bare(head) else head[_PREFIX_BYTES:]), None)
        if entry is None or entry.tag != FIRST:
            return False
        found = 0
        for part in fields(entry.content):
            if part.tag not in (0, FIRST, CHILD, OLD_CHILD, SCHEMA_URL):
                return False
            if part.tag == SCHEMA_URL:
                continue
            tags = [inner.tag for inner in fields(part.content) if inner.tag]
            if not set(tags) <= {FIRST, 0x10 if part.tag == FIRST else CHILD, SCHEMA_URL}:
                return False
            found += len(tags)
            if not part.whole and entry.whole:
                return False
        return found > 0
    except ValueError:
        return False


def _is_bare(head: bytes | bytearray) -> bool:
    """A length that began with this byte would be over 160 MB."""
    return head[:1] == bytes([FIRST])


class _Source:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._held = bytearray()
        self.offset = 0

    def peek(self, size: int) -> bytes:
        """Fewer at the end. A damaged length costs no more memory than the file has bytes."""
        while len(self._held) < size and (chunk := self._stream.read(_CHUNK_BYTES)):
            self._held += chunk
        return bytes(memoryview(self._held)[:size])

    def take(self, size: int) -> bytes:
        taken = self.peek(size)
        del self._held[:size]
        self.offset += len(taken)
        return taken


def read_batches(stream: BinaryIO, skipped: Skipped) -> Iterator[Batch]:
    source = _Source(stream)
    next_message = _next_field if _is_bare(source.peek(1)) else _next_prefixed
    while source.peek(1):
        where = f"at byte {source.offset:,}"
        try:
            message, whole = next_message(source)
        except ValueError as error:  # nothing says where the next one begins
            skipped.damage("message(s)", where, f"{error}; the rest of the file was not read")
            return
        skipped.cut_off = not whole
        yield from _read_message(message, whole, skipped, where, lambda _: None)


def read_request(body: bytes, skipped: Skipped, count: Count) -> Iterator[Batch]:
    return _read_message(body, True, skipped, "at byte 0", count)


def _read_message(
    message: bytes, whole: bool, skipped: Skipped, where: str, count: Count
) -> Iterator[Batch]:
    batches: list[Batch] = []
    try:
        _split(message, batches, skipped, where, count)
    except EOFError:
        if whole:
            skipped.damage("message(s)", where, "it ends in the middle of a field")
        elif batches:
            batches[-1].is_cut_off = True
    except ValueError as error:
        skipped.damage("message(s)", where, error)
    for batch in batches:
        _drop_unreadable(batch, skipped, where)
        yield batch


def _next_field(source: _Source) -> tuple[bytes, bool]:
    """One field of a request is a request too."""
    head = source.peek(21)
    if head[0] & 7 != 2:
        raise ValueError("it is not a request")
    try:
        size, start = read_varint(head, read_varint(head, 0)[1])
    except IndexError:
        return source.take(len(head)), False
    message = source.take(start + size)
    return message, len(message) == start + size


def _next_prefixed(source: _Source) -> tuple[bytes, bool]:
    prefix = source.take(_PREFIX_BYTES)
    size = int.from_bytes(prefix, "big")
    if size > _CHUNK_BYTES and source.peek(1) not in (b"", bytes([FIRST])):
        raise ValueError("it is not a request")
    message = source.take(size)
    return message, len(prefix) == _PREFIX_BYTES and len(message) == size


def _children(message: memoryview, target: Batch | Group, where: str) -> Iterator[memoryview]:
    """Fills in the target, and gives its groups or spans. A group may be cut short."""
    for tag, content, whole in fields(message):
        is_group = tag in (CHILD, OLD_CHILD) and isinstance(target, Batch)
        if len(content) > MAX_SPAN_BYTES and not is_group:
            raise too_large(f"in the message {where}")
        if is_group or (tag == CHILD and whole):
            yield content
        if not whole:
            raise EOFError
        if tag == FIRST:
            target.owner += content
        elif tag == SCHEMA_URL:
            target.schema_url = bytes(content)


def _split(
    message: bytes, batches: list[Batch], skipped: Skipped, where: str, count: Count
) -> None:
    """Adds to `batches` as it goes, so that what came before a fault is kept."""
    for entry in fields(message):
        if entry.tag == FIRST:
            count("resource or scope")
            batches.append(batch := Batch())
            for scope in _children(entry.content, batch, where):
                count("resource or scope")
                batch.groups.append(group := Group())
                signal = None
                for record in _children(scope, group, where):
                    count("span")
                    signal = signal or _signal_of(record)
                    if signal == "span":
                        group.spans.append(frame(CHILD, record))
                    else:
                        skipped.signals[signal] += 1
        if not entry.whole:
            raise EOFError


def _signal_of(record: memoryview) -> str:
    try:
        found = {field.tag: field.content for field in fields(record)}
    except ValueError:
        return "span"  # and it is counted as a bad one
    if found.keys() & _SPAN_TAGS:
        return "span"
    if found.keys() & _LOG_TAGS:
        return "log record"
    return "metric" if _METRIC_NAME.fullmatch(found.get(FIRST, b"")) else "span"


def _drop_unreadable(batch: Batch, skipped: Skipped, where: str) -> None:
    """The pipeline refuses a whole message for one bad span, so its decoder is asked first."""
    blank = [frame(CHILD, b"")]
    in_resource = _fault_in(batch.owner, b"", blank)
    for group in batch.groups:
        kept: list[bytes] = []
        if fault := in_resource or _fault_in(b"", group.owner, blank):
            skipped.bad_spans(len(group.spans), f"in the message {where}", fault)
            group.spans = []
        for first in range(0, len(group.spans), _CHECKED_AT_ONCE):
            run = group.spans[first : first + _CHECKED_AT_ONCE]
            if _fault_in(b"", b"", run) is None:
                kept += run
                continue
            for span in run:
                if (fault := _fault_in(b"", b"", [span])) is None:
                    kept.append(span)
                else:
                    skipped.bad_spans(1, f"in the message {where}", fault)
        group.spans = kept


def _fault_in(resource: bytes, scope: bytes, spans: list[bytes]) -> str | None:
    group = frame(CHILD, b"".join([frame(FIRST, scope), *spans]))
    *_, errors, _ = native.decode((frame(FIRST, frame(FIRST, resource) + group),))
    return errors.get(0)
