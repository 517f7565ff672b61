"""Protobuf's framing, with which spans are regrouped without being parsed."""

from collections.abc import Iterator
from typing import NamedTuple

from gputrail.schemas.store.wire import read_varint

# A request, a ResourceSpans and a ScopeSpans hold only these, and so do those of other signals.
FIRST, CHILD, SCHEMA_URL = 0x0A, 0x12, 0x1A
OLD_CHILD = 1000 << 3 | 2  # instrumentation_library_spans


class Field(NamedTuple):
    tag: int
    content: memoryview
    whole: bool  # False if the message ends inside it


def fields(message: bytes | memoryview) -> Iterator[Field]:
    """ValueError if it is not protobuf. One that is cut short ends in a field that is not whole."""
    data, at = memoryview(message), 0
    while at < len(data):
        try:
            tag, at = read_varint(data, at)
            if tag < 8 or tag & 7 not in (0, 1, 2, 5):
                raise ValueError("it is not protobuf")
            if tag & 7 == 2:
                size, at = read_varint(data, at)
            else:
                size = {1: 8, 5: 4}.get(tag & 7) or read_varint(data, at)[1] - at
        except IndexError:
            yield Field(0, data[:0], False)
            return
        yield Field(tag, data[at : at + size], at + size <= len(data))
        at += size
