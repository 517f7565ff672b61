"""TraceOpts beside a message class that is described here, apart from it."""

import io
import json
import math
import struct

import jsonschema
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, proto
from hypothesis import example, given, settings
from hypothesis import strategies as st

import gputrail
from gputrail import TraceOpts
from gputrail.schemas.store.wire import frame, varint
from tests import ROOT

FIELDS = [
    "duration",
    "use_step_profiler",
    "use_kernel_profiler",
    "use_extended_profiler",
    "use_gpu_profiler",
    "use_sample_profiler",
]


def describe():
    file = descriptor_pb2.FileDescriptorProto(name="opts.proto", syntax="proto3")
    described = file.message_type.add(name="TraceOpts")
    for number, name in enumerate(FIELDS, 1):
        field = described.field.add(name=name, number=number)
        field.type = field.TYPE_DOUBLE if name == "duration" else field.TYPE_BOOL
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("TraceOpts"))


Theirs = describe()

any_bits = st.binary(min_size=8, max_size=8).map(lambda bits: struct.unpack("<d", bits)[0])
durations = st.floats() | any_bits | st.sampled_from([0.0, -0.0, math.nan, math.inf])
values = st.tuples(durations, *[st.booleans()] * 5).map(lambda v: dict(zip(FIELDS, v, strict=True)))
numbers = st.integers(1, 8) | st.integers(1, 2**29 - 1)


def field_of(wire_type, content):
    return st.builds(lambda n, rest: varint(n << 3 | wire_type) + rest, numbers, content)


plain_fields = (
    field_of(0, (st.integers(0, 2) | st.integers(0, 2**64 - 1)).map(varint))
    | field_of(1, st.binary(min_size=8, max_size=8))
    | field_of(5, st.binary(min_size=4, max_size=4))
    | st.builds(lambda n, content: frame(n << 3 | 2, content), numbers, st.binary(max_size=6))
)
fields = st.recursive(
    plain_fields,
    lambda inner: st.builds(
        lambda n, held: varint(n << 3 | 3) + b"".join(held) + varint(n << 3 | 4),
        numbers,
        st.lists(inner, max_size=2),
    ),
    max_leaves=3,
)
messages = st.lists(fields, max_size=6).map(b"".join)


@st.composite
def damaged(draw):
    data = draw(messages)
    at = draw(st.integers(0, len(data)))
    return data[:at] + draw(st.binary(max_size=2)) + data[at + draw(st.integers(0, 9)) :]


def test_the_known_encoding():
    opts = TraceOpts(duration=1.0, use_kernel_profiler=True)
    assert opts.encode().hex(" ") == "09 00 00 00 00 00 00 f0 3f 18 01"
    opts.clear()
    assert (opts, opts.encode(), opts.encoded_len()) == (TraceOpts(), b"", 0)


@given(values)
def test_its_bytes_are_protobufs(given_values):
    ours, theirs = TraceOpts(**given_values), Theirs(**given_values)
    assert ours.encode() == theirs.SerializeToString()
    assert ours.encoded_len() == theirs.ByteSize()
    assert TraceOpts.decode(ours.encode()).encode() == ours.encode()
    stream = io.BytesIO()
    proto.serialize_length_prefixed(theirs, stream)
    assert ours.encode_length_delimited() == stream.getvalue()
    assert TraceOpts.decode_length_delimited(stream.getvalue() + b"next").encode() == ours.encode()


@settings(max_examples=100)
@given(values, messages | damaged() | st.binary(max_size=12))
@example({}, b"\x10" + b"\x80" * 9 + b"\x02")  # only a bit past the 64th
@example({}, b"\x10" + b"\x80" * 10 + b"\x00")
@example({}, b"\x90\x80\x80\x80\x00\x01")  # a tag that is longer than it need be
@example({}, b"\x90\x80\x80\x80\x80\x00\x01")
@example({}, b"\x00\x00")
@example({}, b"\x0b" * 5000)
def test_it_merges_and_refuses_what_protobuf_does(before, data):
    ours, theirs = TraceOpts(**before), Theirs(**before)
    try:
        theirs.MergeFromString(data)
    except message.DecodeError:
        with pytest.raises(gputrail.GputrailError, match="not a TraceOpts"):
            ours.merge(data)
        assert ours.encode() == TraceOpts(**before).encode()
    else:
        ours.merge(data)
        theirs.DiscardUnknownFields()
        assert ours.encode() == theirs.SerializeToString()


@given(values, values)
def test_two_models_merge_as_two_messages_do(left, right):
    ours, theirs = TraceOpts(**left), Theirs(**left)
    ours.merge(TraceOpts(**right))
    theirs.MergeFrom(Theirs(**right))
    assert ours.encode() == theirs.SerializeToString()


def test_delimited_messages_follow_one_another_and_a_cut_one_is_refused():
    first, second = TraceOpts(duration=2), TraceOpts(use_gpu_profiler=True)
    data = first.encode_length_delimited() + second.encode_length_delimited()
    merged = TraceOpts()
    merged.merge_length_delimited(data[merged.merge_length_delimited(data) :])
    assert merged == TraceOpts(duration=2, use_gpu_profiler=True)
    for cut in (b"", data[:1], data[:9]):
        with pytest.raises(ValueError, match="cut short"):
            TraceOpts.decode_length_delimited(cut)


@pytest.mark.parametrize("duration", [1.5, -0.0, math.nan, -math.inf])
def test_its_json_fits_the_schema_and_reads_back(duration):
    schema = json.loads((ROOT / "schemas/json/TraceOpts.json").read_text())
    opts = TraceOpts(duration=duration, use_step_profiler=True)
    jsonschema.validate(json.loads(opts.model_dump_json()), schema)
    assert TraceOpts.model_validate_json(opts.model_dump_json()).encode() == opts.encode()
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"use_steps": True}, schema)
