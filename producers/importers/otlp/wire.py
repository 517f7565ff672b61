"""Protobuf's framing, with which spans are regrouped without being parsed."""

from collections.abc import Iterator
from typing import NamedTuple

from gputrail.schemas.store.wire import read_varint

# The tags of fields 1 to 3. A request holds its entries in FIRST. A ResourceSpans or a ScopeSpans
# holds its resource or scope in FIRST, and its scopes or spans in CHILD. Other signals do the same.
FIRST, CHILD, SCHEMA_URL = 0x0A, 0x12, 0x1A
OLD_CHILD = 1000 << 3 | 2  # instrumentation_library_spans
_VARINT, _LENGTH_DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # wire types


class Field(NamedTuple):
    tag: int
    content: memoryview
    is_whole: bool  # False if the message ends inside it


def fields(message: bytes | memoryview) -> Iterator[Field]:
    """Yield a message's fields, or raise ValueError. If it is cut short, the last is not whole."""
    data, at = memoryview(message), 0
    while at < len(data):
        try:
            tag, at = read_varint(data, at)
            number, wire_type = tag >> 3, tag & 7
            if number and wire_type == _LENGTH_DELIMITED:
                size, at = read_varint(data, at)
            elif number and wire_type in _FIXED_BYTES:
                size = _FIXED_BYTES[wire_type]
            elif number and wire_type == _VARINT:
                size = read_varint(data, at)[1] - at
            else:
                raise ValueError("it is not protobuf")
        except IndexError:
            yield Field(0, data[:0], False)
            return
        yield Field(tag, data[at : at + size], at + size <= len(data))
        at += size
