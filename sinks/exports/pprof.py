"""A profile for pprof: gzip around the message Profile of its profile.proto."""

import gzip
from collections.abc import Iterable, Iterator

from gputrail.schemas.models.exports import Extent, Measure
from gputrail.schemas.store.wire import frame, varint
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

_SAMPLE_TYPE, _SAMPLE, _MAPPING, _LOCATION, _FUNCTION, _STRING = range(1, 7)
_COMMENT, _DEFAULT_SAMPLE_TYPE = 13, 14


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return frame(number << 3 | 2, value)


def _message(*values: int | bytes) -> bytes:
    """With these as its fields 1, 2 and so on."""
    return b"".join(_field(number, value) for number, value in enumerate(values, 1))


def _packed(numbers: Iterable[int]) -> bytes:
    return b"".join(map(varint, numbers))


def pprof(store: Store, extent: Extent, notes: list[str]) -> Iterator[bytes]:
    """The notes become its comments."""
    totals, sampled = stacks(store, extent, _UNITS), sampled_stacks(store, extent)
    if not (found := totals + sampled):
        is_raw = extent.steps is not None
        raise nothing_matches(store, "range, GPU work or allocation", extent, is_raw=is_raw)
    units = _UNITS | dict.fromkeys(SAMPLED if sampled else (), "count")
    strings = {"": 0}

    def text(value: str) -> int:
        return strings.setdefault(value, len(strings))

    fields = [_field(_SAMPLE_TYPE, _message(text(m), text(unit))) for m, unit in units.items()]
    # Its field 7 says that the functions are known, so that pprof looks for no binary.
    fields.append(_field(_MAPPING, _message(1, 0, 0, 0, text("gputrail"), 0, 1)))
    # A name's number in the table of strings is its function's id and its location's too.
    frames = {name: text(name) for stack in found for name in stack.frames}
    for number in frames.values():
        # With no system name, pprof leaves a kernel's template arguments in its name.
        fields.append(_field(_FUNCTION, _message(number, number)))
        fields.append(_field(_LOCATION, _message(number, 1, 0, _message(number))))
    encoded = {name: varint(number) for name, number in frames.items()}
    for stack in found:
        leaf_first = b"".join(encoded[name] for name in reversed(stack.frames))
        labels = [_field(3, _message(text(k), text(v))) for k, v in stack.labels.items() if v]
        sample = _message(leaf_first, _packed(stack.values.get(measure, 0) for measure in units))
        fields.append(_field(_SAMPLE, b"".join([sample, *labels])))

    has_gpu = any(stack.values[Measure.GPU_TIME] for stack in totals)
    shown = Measure.GPU_TIME if has_gpu else Measure.HOST_TIME if totals else Measure.SAMPLES
    fields.append(_field(_DEFAULT_SAMPLE_TYPE, text(shown)))
    fields += [_field(_COMMENT, text(note)) for note in notes]
    fields += [_field(_STRING, value.encode()) for value in strings]
    yield gzip.compress(b"".join(fields), 6, mtime=0)
