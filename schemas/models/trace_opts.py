"""TraceOpts: what a timed capture collects. Its protobuf form is TensorFlow's."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema

from gputrail.schemas.errors import DecodeError
from gputrail.schemas.models.protobuf import Schema
from gputrail.schemas.store.wire import read_varint, varint

# These are in the order of their protobuf fields, from number 2 on.
PROFILERS = ("step", "kernel", "extended", "gpu", "sample")

_SWITCHES = {number: f"bool use_{name}_profiler" for number, name in enumerate(PROFILERS, 2)}
_PROTOBUF = Schema(TraceOpts={1: "double duration", **_SWITCHES})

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
        """The short names of the profilers that are on."""
        return tuple(name for name in PROFILERS if getattr(self, f"use_{name}_profiler"))

    def encode(self) -> bytes:
        return bytes(_PROTOBUF.new("TraceOpts", **vars(self)).SerializeToString())

    def encode_length_delimited(self) -> bytes:
        message = self.encode()
        return varint(len(message)) + message

    def encoded_len(self) -> int:
        return len(self.encode())

    @classmethod
    def decode(cls, data: _Bytes) -> Self:
        """Read a message, and drop the fields that are not known. Damage raises DecodeError."""
        opts = cls()
        opts.merge(data)
        return opts

    @classmethod
    def decode_length_delimited(cls, data: _Bytes) -> Self:
        """Read the length and the message that `data` begins with."""
        opts = cls()
        opts.merge_length_delimited(data)
        return opts

    def merge(self, data: "_Bytes | TraceOpts") -> None:
        """Take the fields that the message has, and keep the rest. Damage changes nothing."""
        from google.protobuf import message

        merged = _PROTOBUF.new("TraceOpts", **vars(self))
        try:
            merged.MergeFromString(
                data.encode() if isinstance(data, TraceOpts) else memoryview(data).tobytes()
            )
        except message.DecodeError:
            raise _damaged("protobuf cannot parse them") from None
        for name in type(self).model_fields:
            setattr(self, name, getattr(merged, name))

    def merge_length_delimited(self, data: _Bytes) -> int:
        """Merge the message that `data` begins with. Returns where the next one would begin."""
        data = bytes(memoryview(data))
        try:
            size, start = read_varint(data, 0)
        except (IndexError, ValueError):
            raise _damaged("their length is cut short or too long") from None
        if start + size > len(data):
            raise _damaged("they are cut short")
        self.merge(data[start : start + size])
        return start + size

    def clear(self) -> None:
        for name, field in type(self).model_fields.items():
            setattr(self, name, field.default)


def _damaged(why: str) -> DecodeError:
    return DecodeError(
        f"these bytes are not a TraceOpts: {why}. Check that they are whole, and whether they "
        "begin with their length."
    )
