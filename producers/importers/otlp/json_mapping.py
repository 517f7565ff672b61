"""Turns parsed OTLP/JSON into protobuf, through opentelemetry-proto's message classes.

Protobuf's own json_format.ParseDict takes five times as long. It also reads hex ids as base64,
rounds large numbers, and refuses text in which a sender has cut a surrogate pair in two.
"""

import base64
from collections.abc import Callable
from decimal import Decimal
from functools import cache
from typing import Any, NamedTuple

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

MAX_NESTING = 30  # of lists and maps in an attribute's value

_ID_BYTES = {"trace_id": 16, "span_id": 8, "parent_span_id": 8}
_COLLECTIONS = ("array_value", "kvlist_value")


def encode(kind: type[Message], parsed: object) -> bytes:
    """Encode a span, a resource or a scope. Unknown fields are ignored.

    A value that its field cannot hold raises ValueError, and one past MAX_NESTING RecursionError.
    """
    _fill(message := kind(), parsed, 0)
    return bytes(message.SerializeToString())


class _Rule(NamedTuple):
    name: str
    convert: Callable[[Any], object] | None  # None for a message
    repeated: bool


def _fill(message: Message, parsed: object, depth: int) -> None:
    if type(parsed) is not dict:
        raise ValueError(f"a {message.DESCRIPTOR.name} must be an object")
    if depth > MAX_NESTING:
        raise RecursionError
    rules = _rules(message.DESCRIPTOR)
    for key, value in parsed.items():
        rule = rules.get(key)
        if rule is None or value is None:
            continue
        name, convert, repeated = rule
        if repeated:
            if type(value) is not list:
                raise ValueError(f"{key} must be a list")
            add = getattr(message, name).add
            for item in value:
                _fill(add(), item, depth)
        elif convert is None:
            inner = getattr(message, name)
            inner.SetInParent()
            _fill(inner, value, depth + (name in _COLLECTIONS))
        else:
            try:
                setattr(message, name, convert(value))
            except (ArithmeticError, TypeError, ValueError):
                raise ValueError(f"{key} cannot be {str(value)[:40]!r}") from None


@cache
def _rules(descriptor: Any) -> dict[str, _Rule]:
    rules: dict[str, _Rule] = {}
    blank = GetMessageClass(descriptor)()
    for field in descriptor.fields:
        repeated = hasattr(getattr(blank, field.name), "append")
        if repeated and field.message_type is None:  # only in entity references, which are not kept
            continue
        rules[field.name] = rules[field.json_name] = _Rule(field.name, _converter(field), repeated)
    return rules


def _converter(field: Any) -> Callable[[Any], object] | None:
    if size := _ID_BYTES.get(field.name):
        return lambda value: _id(value, size)
    if field.enum_type is not None:
        numbers = {value.name: value.number for value in field.enum_type.values}
        # A name from a later version reads as "unspecified".
        return lambda value: numbers.get(value, 0) if str(value)[:1].isalpha() else _integer(value)
    converters: dict[int, Callable[[Any], object] | None] = {
        FieldDescriptor.TYPE_MESSAGE: None,
        FieldDescriptor.TYPE_STRING: valid_text,
        FieldDescriptor.TYPE_BYTES: _base64,
        FieldDescriptor.TYPE_BOOL: _boolean,
        FieldDescriptor.TYPE_DOUBLE: float,
    }
    return converters.get(field.type, _integer)


def valid_text(value: object) -> str:
    """Replace half a surrogate pair, which JSON can spell and UTF-8 cannot, with U+FFFD."""
    if type(value) is not str:
        raise ValueError("a name or URL must be a string")
    if value.isascii():
        return value
    return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _integer(value: Any) -> int:
    if type(value) is int:
        return value
    if type(value) is str and value.isdecimal():
        return int(value)
    number = Decimal(value)
    if type(value) is bool or number.adjusted() > 20 or number != number.to_integral_value():
        raise ValueError
    return int(number)


def _boolean(value: object) -> bool:
    if type(value) is not bool and value not in ("true", "false"):
        raise ValueError
    return value in (True, "true")


def _base64(value: str) -> bytes:
    bare = str.rstrip(value, "=")
    return base64.b64decode(bare + "=" * (-len(bare) % 4), altchars=b"-_", validate=True)


def _id(value: str, size: int) -> bytes:
    """An id is hex, or the base64 of protobuf's own JSON printer, which always ends in `=`."""
    decoded = _base64(value) if str.endswith(value, "=") else bytes.fromhex(value)
    if len(decoded) not in (0, size):
        raise ValueError
    return decoded
