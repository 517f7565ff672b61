"""The first stage: OTLP messages to Arrow."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gputrail.pipeline.source import Message, Reject
from gputrail.pipeline.stages.arrays import numbers
from gputrail.pipeline.stages.merging import joined_runs
from gputrail.pipeline.stages.steps import step_rows
from gputrail.pipeline.stages.summaries import Summaries
from gputrail.schemas import native
from gputrail.schemas.store import attributes, tables
from gputrail.schemas.store.losses import Loss

_FIRST_RELEASED_FORMAT = 2
_INT64_MAX = 2**63 - 1
_MAX_CACHED_CHARACTERS = 16_000


@dataclass(frozen=True)
class Decoded:
    spans: pa.Table  # tables.SPANS, with each text column as a dictionary
    # Rows of tables.BATCHES. Their rows here follow each other, and `span_rows`, `folded_rows` and
    # `step_rows` say how many each has. Each also has its `step_stacks` and `stalls`, as JSON.
    batches: list[dict[str, Any]]
    rejects: list[Reject]
    folded: pa.Table  # tables.FOLDED
    steps: pa.Table  # tables.STEPS


def digest(*parts: bytes) -> str:
    hashed = hashlib.blake2b(digest_size=16)
    for part in parts:
        hashed.update(part)
    return hashed.hexdigest()


def decode(messages: list[Message]) -> Decoded:
    """Decode what can be. A message is taken whole or rejected whole."""
    payloads = tuple(message.payload for message in messages)
    rows, buffers, batches, steps, errors, arrays = native.decode(payloads)
    resources = _dictionary(buffers["resource"][3]).to_pylist()

    rejects = {i: _undecodable(messages[i], why) for i, why in errors.items()}
    rejects |= {i: _undecodable(m, "it is empty") for i, m in enumerate(messages) if not m.payload}
    for index, _, resource, *_ in batches:
        message, version = messages[index], _describe(resources[resource]).format
        if version is not None and version > native.MESSAGE_FORMAT:
            detail = f"it has format {version}; this gputrail reads up to {native.MESSAGE_FORMAT}"
            rejects[index] = Reject(Loss.NEWER_FORMAT, message.origin, detail, message.payload)
        elif version is not None and version < _FIRST_RELEASED_FORMAT:
            detail = f"it has format {version}, which no release wrote"
            rejects[index] = _undecodable(message, detail)
    if any(index in rejects for index, *_ in batches):
        rest = decode([message for i, message in enumerate(messages) if i not in rejects])
        return replace(rest, rejects=list(rejects.values()))

    columns = {field.name: _array(field, rows, *buffers[field.name]) for field in tables.DECODED}
    ledger_rows = _ledger_rows(messages, batches, resources, columns)
    _note_marked_steps(ledger_rows, columns)
    spans = pa.table(_label_columns(ledger_rows) | columns)
    summaries = Summaries(*arrays)
    for index, row in enumerate(ledger_rows if len(summaries) else ()):
        _count_folded(row, summaries.of_batch(index))
    folded = summaries.table(ledger_rows, columns)
    return Decoded(
        spans, ledger_rows, list(rejects.values()), folded, step_rows(steps, ledger_rows)
    )


def is_too_new(payload: bytes) -> bool:
    """Whether a message has a format that only a later gputrail can read."""
    return any(each.loss is Loss.NEWER_FORMAT for each in decode([Message("", payload)]).rejects)


def _note_marked_steps(batches: list[dict[str, Any]], spans: dict[str, pa.Array]) -> None:
    kinds = spans["kind"]
    code = pc.index(kinds.dictionary, "marker").as_py()
    if code < 0:
        return
    has_step = spans["step"].is_valid().to_numpy(zero_copy_only=False)
    marked = np.flatnonzero((numbers(kinds.indices, -1) == code) & has_step)
    steps = numbers(spans["step"], 0)[marked]
    owners = np.searchsorted(np.cumsum([batch["span_rows"] for batch in batches]), marked, "right")
    runs = joined_runs(owners, steps, steps, len(batches))
    for batch, own in zip(batches, runs.to_pylist(), strict=True):
        batch["steps"] = own or None


def _count_folded(row: dict[str, Any], summaries: NDArray[Any]) -> None:
    if len(summaries) == 0:
        return
    times = [int(summaries["start_ns"].min()), int(summaries["end_ns"].max())]
    times += [row[edge] for edge in ("first_ns", "last_ns") if row[edge] is not None]
    count = int(summaries["execution_count"].sum())
    row |= {"first_ns": min(times), "last_ns": max(times), "folded_rows": len(summaries)}
    row |= {"folded_count": count, "event_count": row["event_count"] + count}


def _undecodable(message: Message, why: str) -> Reject:
    if message.payload.lstrip(b"\xef\xbb\xbf \t\r").startswith(b"{"):
        why = "it is JSON; have its sender use the otlp_proto encoding"
    return Reject(Loss.UNDECODABLE, message.origin, why, message.payload)


def _dictionary(buffers: Any) -> pa.Array:
    size, offsets, text = buffers
    return pa.Array.from_buffers(pa.string(), size, [None, *map(pa.py_buffer, (offsets, text))])


def _array(
    field: pa.Field, rows: int, filled: int, valid: Any, values: Any, texts: Any
) -> pa.Array:
    is_flag = pa.types.is_boolean(field.type)
    stored = pa.int8() if is_flag else pa.int32() if texts else field.type
    if filled:
        array = pa.Array.from_buffers(stored, rows, [pa.py_buffer(valid), pa.py_buffer(values)])
    else:
        array = _nulls(rows, stored)
    if texts:
        return pa.DictionaryArray.from_arrays(array, _dictionary(texts), safe=False)
    return array.is_valid() if is_flag else array


@lru_cache(maxsize=4)
def _nulls(rows: int, type_: pa.DataType) -> pa.Array:
    """Half of the columns are usually empty, and can share the zeroes."""
    return pa.nulls(rows, type_)


@dataclass(frozen=True)
class _Resource:
    labels: dict[str, Any]
    sources: list[str] | None
    format: int | None  # None for a sender other than gputrail


def _count(value: object) -> int | None:
    if isinstance(value, str) and value.isdecimal() and len(value) < 19:
        return int(value)
    return value if type(value) is int and 0 <= value <= _INT64_MAX else None


def _text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)


def labels_of(resource_json: str) -> dict[str, Any]:
    return _describe(resource_json).labels


def _describe(resource_json: str) -> _Resource:
    is_small = len(resource_json) <= _MAX_CACHED_CHARACTERS
    return (_read_resource if is_small else _read_resource.__wrapped__)(resource_json)


@lru_cache(maxsize=4096)
def _read_resource(resource_json: str) -> _Resource:
    found = json.loads(resource_json)
    # Another sender has no process id, and its instance id is unique only within its service.
    names = attributes.NAMESPACE, attributes.SERVICE, attributes.INSTANCE
    identity = [found.get(name) for name in names] if attributes.INSTANCE in found else found
    labels = {
        "service": _text(found.get(attributes.SERVICE)),
        "version": _text(found.get(attributes.VERSION)),
        "host": _text(found.get(attributes.HOST)),
        "pid": _count(found.get(attributes.PID)),
        "rank": _count(found.get(attributes.RANK)),
        "process": _text(found.get(attributes.PROCESS))
        or digest(json.dumps(identity, sort_keys=True).encode()),
    }
    sources = found.get(attributes.SOURCES)
    sources = [str(source) for source in sources] if isinstance(sources, list) else None
    return _Resource(labels, sources, _count(found.get(attributes.FORMAT)))


def _label_columns(batches: list[dict[str, Any]]) -> dict[str, pa.Array]:
    """Repeats each batch's labels for each of its spans."""
    counts = np.array([batch["span_rows"] for batch in batches], np.int64)

    def spread(values: pa.Array) -> pa.Array:
        if values.null_count == len(values):
            return _nulls(int(counts.sum()), values.type)
        nulls = values.is_null().to_numpy(zero_copy_only=False)
        mask = np.repeat(nulls, counts) if values.null_count else None
        return pa.array(np.repeat(values.fill_null(0).to_numpy(), counts), mask=mask)

    columns = {}
    for field in tables.LABELS:
        values = pa.array([batch[field.name] for batch in batches], field.type)
        if pa.types.is_string(field.type):
            coded = values.dictionary_encode()
            columns[field.name] = pa.DictionaryArray.from_arrays(
                spread(coded.indices), coded.dictionary, safe=False
            )
        else:
            columns[field.name] = spread(values)
    return columns


def _ledger_rows(
    messages: list[Message], batches: list[Any], resources: list[str], spans: dict[str, pa.Array]
) -> list[dict[str, Any]]:
    start = numbers(spans["start_ns"], -1)
    end = start + numbers(spans["duration_ns"], 0)
    start = start.view(np.uint64)  # so that an unknown time is never the least
    digests: dict[int, str] = {}
    rows: list[dict[str, Any]] = []
    first_row = 0
    previous_index, position = -1, 0
    for index, count, resource_code, beat_ns, beat_json, open_ranges, *others in batches:
        notes, stacks, stalls = others
        previous_index, position = index, position + 1 if index == previous_index else 0
        resource = _describe(resources[resource_code])
        row = resource.labels | _heartbeat(beat_json, open_ranges)
        row |= {"resource": resources[resource_code], "sources": resource.sources}
        if row.get("sequence") is None:
            if index not in digests:
                digests[index] = digest(messages[index].payload)
            row["digest"] = f"{digests[index]}-{position}"

        own = slice(first_row, first_row + count)
        first_row += count
        times = [int(start[own].min()), int(end[own].max())] if count else []
        # `lost` is reported long after the process died, and an empty dump has no time.
        if beat_json and beat_ns and row["state"] != "lost":
            times.append(beat_ns)
        times = [time for time in times if 0 <= time <= _INT64_MAX]
        row |= {"first_ns": min(times, default=None), "last_ns": max(times, default=None)}
        row |= {
            "span_rows": count,
            "folded_rows": 0,
            "event_count": count - spans["folded"][own].true_count,  # summaries count those
            "unfinished_count": spans["unfinished"][own].true_count,
            "captures": f"[{notes}]" if notes else None,
            "step_stacks": f"[{stacks}]" if stacks else None,
            "stalls": f"[{stalls}]" if stalls else None,
        }
        rows.append(row)
    return rows


def _heartbeat(attributes_json: str, open_ranges: str) -> dict[str, Any]:
    if not attributes_json:
        return {}
    found = json.loads(attributes_json)
    return {
        "sequence": _count(found.get(attributes.SEQUENCE)),
        "events_before": _count(found.get(attributes.EVENTS_BEFORE)),
        "state": _text(found.get(attributes.STATE)),
        "open_ranges": open_ranges,
        "lost": [
            (key.removeprefix(attributes.LOST_PREFIX), _count(events))
            for key, events in found.items()
            if key.startswith(attributes.LOST_PREFIX)
        ],
    }
