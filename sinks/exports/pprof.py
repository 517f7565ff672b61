"""A profile for pprof, which is a gzipped protobuf message."""

import gzip
from collections.abc import Iterator

from gputrail.schemas.models.exports import Extent, Measure
from gputrail.schemas.models.protobuf import Schema
from gputrail.sinks.exports.sampled_stacks import SAMPLED, sampled_stacks
from gputrail.sinks.exports.spans import nothing_matches
from gputrail.sinks.exports.stacks import stacks
from gputrail.sinks.query.store import Store

_UNITS = {
    Measure.HOST_TIME: "nanoseconds",
    Measure.GPU_TIME: "nanoseconds",
    Measure.HOST_COUNT: "count",
    Measure.GPU_COUNT: "count",
    Measure.ALLOCATED: "bytes",
}

# The fields that we write of pprof's profile.proto. Text is an index into `string_table`.
_PROTOBUF = Schema(
    Profile={
        1: "repeated ValueType sample_type",
        2: "repeated Sample sample",
        3: "repeated Mapping mapping",
        4: "repeated Location location",
        5: "repeated Function function",
        6: "repeated string string_table",
        13: "repeated int64 comment",
        14: "int64 default_sample_type",
    },
    ValueType={1: "int64 type", 2: "int64 unit"},
    Sample={1: "repeated uint64 location_id", 2: "repeated int64 value", 3: "repeated Label label"},
    Label={1: "int64 key", 2: "int64 str"},
    Mapping={1: "uint64 id", 5: "int64 filename", 7: "bool has_functions"},
    Location={1: "uint64 id", 2: "uint64 mapping_id", 4: "repeated Line line"},
    Line={1: "uint64 function_id"},
    Function={1: "uint64 id", 2: "int64 name"},
)


def pprof(store: Store, extent: Extent, notes: list[str]) -> Iterator[bytes]:
    """Yield the profile, which has the `notes` as its comments."""
    totals, sampled = stacks(store, extent, _UNITS), sampled_stacks(store, extent)
    if not (found := totals + sampled):
        is_raw = extent.steps is not None
        raise nothing_matches(store, "range, GPU work or allocation", extent, is_raw=is_raw)
    units = _UNITS | dict.fromkeys(SAMPLED if sampled else (), "count")
    strings = {"": 0}

    def text(value: str) -> int:
        return strings.setdefault(value, len(strings))

    profile = _PROTOBUF.new("Profile")
    for measure, unit in units.items():
        profile.sample_type.add(type=text(measure), unit=text(unit))
    # With has_functions, pprof looks for no binary.
    profile.mapping.add(id=1, filename=text("gputrail"), has_functions=True)
    # A name's index in the table of strings is its function's id and its location's too.
    frames = {name: text(name) for stack in found for name in stack.frames}
    for index in frames.values():
        # With no system name, pprof leaves a kernel's template arguments in its name.
        profile.function.add(id=index, name=index)
        profile.location.add(id=index, mapping_id=1).line.add(function_id=index)
    for stack in found:
        profile.sample.add(
            location_id=[frames[name] for name in reversed(stack.frames)],
            value=[stack.values.get(measure, 0) for measure in units],
            label=[{"key": text(k), "str": text(v)} for k, v in stack.labels.items() if v],
        )

    has_gpu = any(stack.values[Measure.GPU_TIME] for stack in totals)
    shown = Measure.GPU_TIME if has_gpu else Measure.HOST_TIME if totals else Measure.SAMPLES
    profile.default_sample_type = text(shown)
    profile.comment.extend(map(text, notes))
    profile.string_table.extend(strings)
    yield gzip.compress(profile.SerializeToString(), 6, mtime=0)
