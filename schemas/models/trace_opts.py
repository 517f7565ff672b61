"""TraceOpts: what a timed capture collects. Its protobuf form is TensorFlow's."""

import struct
from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema

from gputrail.schemas.errors import DecodeError
from gputrail.schemas.store.wire import read_varint, varint

# In the order of their fields, from number 2 on.
PROFILERS = ("step", "kernel", "extended", "gpu", "sample")

_VARINT, _FIXED64, _BYTES, _GROUP, _END_GROUP, _FIXED32 = range(6)
_DURATION = 1 << 3 | _FIXED64
_SWITCHES = {n << 3 | _VARINT: f"use_{name}_profiler" for n, name in enumerate(PROFILERS, 2)}
_MAX_DEPTH = 100

_Bytes = bytes | bytearray | memoryview

# JSON has no words for the numbers that are not finite. These are protobuf's.
_Double = Annotated[
    float,
    WithJsonSchema({"anyOf": [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]}),
]


class TraceOpts(BaseModel):
    """What a timed trace collects from each worker. It holds any duration; a capture checks it."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, ser_json_inf_nan="strings")

    duration: _Double = Field(default=0.0, description="Seconds to trace.")
    use_step_profiler: bool = Field(
        default=False, description="A breakdown of each step, per worker."
    )
    use_kernel_profiler: bool = Field(
        default=False, description="Every kernel, copy and memset raw, whatever the event budget."
    )
    use_extended_profiler: bool = Field(
        default=False, description="PyTorch's operators, with shapes, flops and allocations."
    )
    use_gpu_profiler: bool = Field(
        default=False, description="Device readings, and the stream time of ranges."
    )
    use_sample_profiler: bool = Field(default=False, description="Sampled Python stacks.")

    def profilers(self) -> tuple[str, ...]:
        """The short names of those that are on."""
        return tuple(name for name in PROFILERS if getattr(self, f"use_{name}_profiler"))

    def encode(self) -> bytes:
        duration = struct.pack("<d", self.duration)
        fields = [bytes([_DURATION]) + duration] if any(duration) else []  # -0.0 is written
        fields += [bytes([tag, 1]) for tag, name in _SWITCHES.items() if getattr(self, name)]
        return b"".join(fields)

    def encode_length_delimited(self) -> bytes:
        message = self.encode()
        return varint(len(message)) + message

    def encoded_len(self) -> int:
        return len(self.encode())

    @classmethod
    def decode(cls, data: _Bytes) -> Self:
        """Fields that it does not know are dropped. Damage raises DecodeError."""
        opts = cls()
        opts.merge(data)
        return opts

    @classmethod
    def decode_length_delimited(cls, data: _Bytes) -> Self:
        """The message that `data` begins with."""
        opts = cls()
        opts.merge_length_delimited(data)
        return opts

    def merge(self, data: "_Bytes | TraceOpts") -> None:
        """Take the fields that the message has, and keep the rest. Damage changes nothing."""
        message = data.encode() if isinstance(data, TraceOpts) else bytes(memoryview(data))
        try:
            found = dict(_known_fields(message))
        except (IndexError, ValueError) as error:
            raise _damaged(error) from None
        for name, value in found.items():
            setattr(self, name, value)

    def merge_length_delimited(self, data: _Bytes) -> int:
        """Merge the message that `data` begins with. Returns where the next one would begin."""
        data = bytes(memoryview(data))
        try:
            size, start = read_varint(data, 0)
            end = _skip(data, start, size)
        except (IndexError, ValueError) as error:
            raise _damaged(error) from None
        self.merge(data[start:end])
        return end

    def clear(self) -> None:
        for name, field in type(self).model_fields.items():
            setattr(self, name, field.default)


def _known_fields(data: bytes) -> Iterator[tuple[str, float | bool]]:
    """A known number with another wire type is an unknown field, as in protobuf's own parsers."""
    at = 0
    groups: list[int] = []
    while at < len(data) or groups:
        tag, start = read_varint(data, at)
        number, wire_type = tag >> 3, tag & 7
        if not 0 < number < 1 << 29 or start - at > 5 or wire_type > _FIXED32:
            raise ValueError(f"byte {at} does not begin a field")
        at = start
        if wire_type == _VARINT:
            value, at = read_varint(data, start)
            if tag in _SWITCHES and not groups:
                yield _SWITCHES[tag], value % 2**64 != 0
        elif wire_type == _BYTES:
            size, start = read_varint(data, start)
            at = _skip(data, start, size)
        elif wire_type == _GROUP:
            groups.append(number)
            if len(groups) > _MAX_DEPTH:
                raise ValueError("its groups are nested too deeply")
        elif wire_type == _END_GROUP:
            if not groups or groups.pop() != number:
                raise ValueError("a group ends that did not begin")
        else:
            at = _skip(data, start, 8 if wire_type == _FIXED64 else 4)
            if tag == _DURATION and not groups:
                yield "duration", struct.unpack_from("<d", data, start)[0]


def _skip(data: bytes, start: int, size: int) -> int:
    if start + size > len(data):
        raise IndexError
    return start + size


def _damaged(error: Exception) -> DecodeError:
    why = "they are cut short" if isinstance(error, IndexError) else error
    return DecodeError(
        f"these bytes are not a TraceOpts: {why}. Check that they are whole, and whether they "
        "begin with their length."
    )
