"""Converts between dictionaries and OTLP's attributes."""

from collections.abc import Mapping
from contextlib import suppress

from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource


def key_values(values: Mapping[str, object]) -> list[KeyValue]:
    """None is left out, and a value that is neither a list nor an integer becomes text."""
    return [KeyValue(key=key, value=_any_value(v)) for key, v in values.items() if v is not None]


def _any_value(value: object) -> AnyValue:
    if isinstance(value, list):
        return AnyValue(array_value=ArrayValue(values=map(_any_value, value)))
    if isinstance(value, int):
        return AnyValue(int_value=value)
    return AnyValue(string_value=str(value).encode(errors="backslashreplace").decode())


def labels_of(resource: bytes) -> dict[str, str]:
    """Return an encoded resource's text and integer attributes, or none if it is damaged."""
    with suppress(DecodeError):
        return {
            pair.key: str(getattr(pair.value, kind))
            for pair in Resource.FromString(resource).attributes
            if (kind := pair.value.WhichOneof("value") or "") in ("string_value", "int_value")
        }
    return {}
