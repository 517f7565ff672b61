"""Reads one rank's dump, as JSON or pickle."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from gputrail.producers.importers.flight_recorder import plain_pickle
from gputrail.producers.importers.import_task import ImportTask
from gputrail.producers.importers.loaded_trace import choose_labels
from gputrail.producers.importers.otlp.key_values import key_values
from gputrail.producers.importers.trace_file import TraceFile
from gputrail.producers.importers.version_labels import folder_of, name_of, stem_of
from gputrail.schemas import native
from gputrail.schemas.errors import NotATrace, TraceFileError
from gputrail.schemas.store import attributes

_MAX_BYTES = 64 << 20
_MAX_DEPTH = 16
# A pickle shares its keys, so written out it grows, but by less than this.
_MAX_GROWTH = 32
_MAX_FRAMES, _MAX_FRAME_CHARACTERS = 128, 500
_MAX_MISSING_LISTED = 8

_PICKLE = re.compile(rb"\x80[\x02-\x05]|\(dp\d|\}q|c[\w.]+\n[\w.]+\np\d")
# PyTorch's traces have a `pg_config` too, which is a list.
_FIRST_KEY = re.compile(r'("pg_config"\s*:\s*\{|"profiling_name"\s*:)|"traceEvents"|"ph"\s*:')
_RANK_AFTER_WORD = re.compile(r"rank[-_]?(\d{1,7})(?!\d)", re.I)
_RANK_AT_END = re.compile(r"(?<!\d)(\d{1,7})$")


def matches(file: TraceFile) -> bool:
    key = _FIRST_KEY.search(file.head_text)
    return bool(_PICKLE.match(file.head) or (key and key[1]))


def read_messages(file: TraceFile, task: ImportTask) -> Iterator[bytes]:
    rank = _rank_in_name(task.path)
    # A folder of traces may have other pickles, such as checkpoints, which are only skipped.
    looks_like_a_dump = b"pg_config" in file.head or b"profiling_name" in file.head
    refusal = TraceFileError if looks_like_a_dump or rank is not None else NotATrace
    content = _content(file, refusal)
    dump = _parsed(content, refusal)
    if not isinstance(dump, dict) or not {"entries", "pg_config"} & dump.keys():
        raise NotATrace("it is no dump of Flight Recorder, which has `entries` or `pg_config`")
    if isinstance(dump.get("rank"), int) and 0 <= dump["rank"] < 2**31:
        rank = dump["rank"]
    if rank is None:
        raise TraceFileError(
            "only a dump's name says which rank made it; rename it to end in that, as in trace_3"
        )

    report = _report(dump, len(content))
    members = {number for group in report["groups"] for number in group["ranks"]}
    if members and rank not in members:
        raise TraceFileError(
            f"its name says rank {rank}, which is in none of its groups; give it its own rank"
        )
    _note_missing_dumps(task, members)
    # Two ranks' dumps can have the same bytes, and so can a stuck rank's from two moments.
    digest = hashlib.sha256(f"{rank} {folder_of(task.path)} ".encode() + content).hexdigest()
    service, version = choose_labels(task, digest, rank, by_folder=True)
    if task.is_duplicate:
        task.notes.clear()
        return
    task.holds = f"rank {rank}'s collectives"
    identity = hashlib.sha256(json.dumps([digest, service, version]).encode())
    labels: dict[str, str | int | None] = {
        attributes.FORMAT: native.MESSAGE_FORMAT,
        attributes.PROCESS: identity.hexdigest()[:32],
        attributes.SERVICE: service,
        attributes.VERSION: version,
        attributes.RANK: rank,
        attributes.FILE: name_of(task.path),
        attributes.FILE_FOLDER: folder_of(task.path),
        attributes.FILE_CONTENT: digest,
    }
    yield _message(labels, report)


def _message(labels: dict[str, str | int | None], report: dict[str, Any]) -> bytes:
    """The stall begins with the oldest pending collective, or else with the last of all."""
    issued = [each for each in report["collectives"] or () if (each["created_ns"] or 0) > 0]
    pending = [each["created_ns"] for each in issued if each["is_pending"]]
    time_ns = min(pending, default=max((each["created_ns"] for each in issued), default=0))
    spans = {
        attributes.STALL: {attributes.KIND: "marker", attributes.STALL: json.dumps(report)},
        "gputrail.heartbeat": {attributes.KIND: "heartbeat", attributes.STATE: "imported"},
    }
    message = TracesData()
    batch = message.resource_spans.add()
    batch.resource.attributes.extend(key_values(labels))
    scope = batch.scope_spans.add()
    for name, own in spans.items():
        span = scope.spans.add(name=name, attributes=key_values(own))
        span.start_time_unix_nano = span.end_time_unix_nano = time_ns
    return bytes(message.SerializeToString())


def _rank_in_name(path: Path) -> int | None:
    found = _RANK_AFTER_WORD.search(path.name) or _RANK_AT_END.search(stem_of(path))
    return int(found[1]) if found else None


def _content(file: TraceFile, refusal: type[TraceFileError]) -> bytes:
    content = bytearray()
    for chunk in file.chunks:
        content += chunk
        if len(content) > _MAX_BYTES:
            raise refusal(
                f"it is over {_MAX_BYTES >> 20} MB, which is too large for a dump of Flight "
                "Recorder; dump it with onlyActive=True, or lower TORCH_FR_BUFFER_SIZE"
            )
    return bytes(content)


def _parsed(content: bytes, refusal: type[TraceFileError]) -> Any:
    try:
        return plain_pickle.load(content) if _PICKLE.match(content) else json.loads(content)
    except plain_pickle.NotPlainData as error:
        raise refusal(f"it is a pickle that {error}") from None
    except (ValueError, RecursionError) as error:
        raise TraceFileError(f"its JSON is damaged or cut off ({error}); copy it again") from None


def _report(dump: dict[str, Any], file_bytes: int) -> dict[str, Any]:
    entries = dump.get("entries", [])
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise TraceFileError("its `entries` are not a list of collectives")
    frames = {id(each): each.pop("frames", None) for each in {id(e): e for e in entries}.values()}
    kept = {"pg_config": dump.get("pg_config", {}), "entries": entries}
    if _written_size(kept, {}, _MAX_DEPTH) > _MAX_GROWTH * file_bytes:
        raise TraceFileError("it repeats its values far more often than a dump does")
    try:
        report: dict[str, Any] = json.loads(native.stall_of_flight_record(json.dumps(kept)))
    except ValueError as error:
        raise TraceFileError(f"it is no dump of Flight Recorder: {error}") from None

    pending = {each["created_ns"] for each in report["collectives"] or () if each["is_pending"]}
    waiting = (
        e for e in entries if isinstance(t := e.get("time_created_ns"), int) and t in pending
    )
    entry = next(waiting, entries[-1] if entries else None)
    return {"state": "stalled", **report, "threads": _threads(frames.get(id(entry)))}


def _written_size(value: Any, sizes: dict[int, int], depth_left: int) -> int:
    """About how long its JSON would be. A value that is there many times is measured once."""
    if not isinstance(value, list | dict):
        return (
            len(value) + 1
            if isinstance(value, str)
            else len(f"{value:x}" if type(value) is int else "null")
        )
    if depth_left == 0:
        raise TraceFileError("it is nested far deeper than a dump is")
    if id(value) not in sizes:
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        sizes[id(value)] = 2 + sum(_written_size(part, sizes, depth_left - 1) for part in parts)
    return sizes[id(value)]


def _threads(frames: Any) -> list[dict[str, Any]]:
    """A dump has the innermost frame first."""
    if not isinstance(frames, list) or not frames:
        return []
    kept = [frame for frame in frames[:_MAX_FRAMES] if isinstance(frame, dict)][::-1]

    def texts(key: str) -> list[str]:
        values = (frame.get(key) for frame in kept)
        return [each[-_MAX_FRAME_CHARACTERS:] if isinstance(each, str) else "" for each in values]

    lines = [n if type(n := frame.get("line")) is int and 0 <= n < 2**31 else 0 for frame in kept]
    stack = {"functions": texts("name"), "files": texts("filename"), "lines": lines}
    return [{"is_stepping": True, **stack}]


def _note_missing_dumps(task: ImportTask, members: set[int]) -> None:
    """It is said once for a folder, with its lowest rank's dump."""
    beside = (path for path in task.all_paths if path.parent == task.path.parent)
    given = {rank for path in beside if (rank := _rank_in_name(path)) is not None}
    missing = sorted((members or set(range(max(given, default=0)))) - given)
    if missing and len(given) > 1 and _rank_in_name(task.path) == min(given):
        listed = ", ".join(map(str, missing[:_MAX_MISSING_LISTED]))
        more = " and others" if len(missing) > _MAX_MISSING_LISTED else ""
        task.notes.append(f"no dump was given for rank {listed}{more} of its job")
