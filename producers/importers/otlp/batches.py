"""What both OTLP readers find in a file, and how that becomes messages of a bounded size."""

import hashlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from gputrail.producers.importers.otlp.wire import CHILD, FIRST, SCHEMA_URL, fields
from gputrail.schemas.errors import TraceFileError
from gputrail.schemas.store.wire import frame, varint

MAX_SPAN_BYTES = 4_000_000

# Over the size of a recorder's batch, which must stay in one piece with its heartbeat.
_MESSAGE_BYTES = 2_000_000
_SCOPE_FRAMING_BYTES = 15
_REPEAT = 50_000 << 3 | 2  # a field that OTLP does not have, so readers pass over it
_RUN_SPANS = 64


def too_large(where: str) -> TraceFileError:
    return TraceFileError(
        f"a span or other value {where} is over the limit of {MAX_SPAN_BYTES // 10**6} MB. Take it "
        "out, or have its sender set OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT."
    )


@dataclass
class Group:
    """The spans of one scope, each framed as a field. `owner` is the encoded scope."""

    owner: bytes = b""
    schema_url: bytes = b""
    spans: list[bytes] = field(default_factory=list)


@dataclass
class Batch:
    """The groups of one resource. `owner` is the encoded resource."""

    owner: bytes = b""
    schema_url: bytes = b""
    groups: list[Group] = field(default_factory=list)
    is_cut_off: bool = False  # by the end of the file, which may grow


# Is told of each "span" and each "resource or scope" of a request, and may raise.
Count = Callable[[str], None]


@dataclass
class Skipped:
    """What a file held besides the spans that were kept."""

    kept: int = 0
    first_span: bytes = b""
    last_resource: bytes = b""
    signals: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    first_faults: dict[str, str] = field(default_factory=dict)
    cut_off: bool = False
    bad: int = 0
    first_damage: str | None = None

    def bad_spans(self, count: int, where: str, why: object) -> None:
        self.bad += count
        if count:
            self._add("span(s) were not valid OTLP and were skipped", count, f"{where}: {why}")

    def damage(self, unit: str, where: str, why: object) -> None:
        what = f"{unit} were damaged or not OTLP, and were skipped from the fault on"
        self.first_damage = self.first_damage or f"{where}: {why}"
        self._add(what, 1, f"{where}: {why}")

    def _add(self, what: str, count: int, example: str) -> None:
        self.faults[what] += count
        self.first_faults.setdefault(what, example)

    def sentences(self) -> list[str]:
        said = [
            f"{count:,} {what} (the first {self.first_faults[what]})"
            for what, count in self.faults.items()
        ]
        if others := [f"{count:,} {name}(s)" for name, count in self.signals.items() if count]:
            said.append(f"{' and '.join(others)} were skipped")
        if self.cut_off:
            kept = f", so only its {self.kept:,} whole span(s) were read" if self.kept else ""
            said.append(f"the file is cut off{kept}")
        return said

    def report(self, note: Callable[[str], None]) -> None:
        said = self.sentences()
        if not self.kept:
            raise TraceFileError(
                f"{'; '.join(['it holds no spans', *said])}. Give a whole file of OTLP traces, "
                "such as the Collector's file exporter writes in a traces pipeline."
            )
        for sentence in said:
            note(sentence)


class _Packer:
    """Joins entries into messages. The ledger knows a message by its digest, so one ends wherever
    an `earlier` message did. A file that has grown thus gives its old messages, and then new ones.
    """

    def __init__(self, size: int, earlier: Container[bytes]) -> None:
        self._size, self._earlier = size, earlier
        self._message, self._hash = bytearray(), _hash_of(b"")
        self._seen: Counter[bytes] = Counter()

    def add(self, entry: bytes) -> Iterator[bytes]:
        if len(self._message) + len(entry) > self._size:
            yield from self.finish()
        self._message += entry
        self._hash.update(entry)
        if self._was_sent(self._hash):
            yield from self.finish()

    def finish(self) -> Iterator[bytes]:
        if self._message:
            yield bytes(self._message) + self._repeat_mark(self._hash)
            self._seen[self._hash.digest()] += 1
            self._message, self._hash = bytearray(), _hash_of(b"")

    def split_off(self, batch: Batch, resource: bytes) -> Iterator[bytes]:
        """Takes from the batch the spans that go into messages of their own.

        A batch that is cut off is sent in short runs and single spans, without the schema URLs
        that may be still to come. When it is whole, those can be found again one after another.
        """
        for group in batch.groups:
            at = 0
            while at < len(group.spans):
                runs = {
                    count: frame(FIRST, _joined(resource, _scope(Group(group.owner), run), b""))
                    for count in (_RUN_SPANS, 1)
                    if len(run := group.spans[at : at + count]) == count
                    and (count == 1 or sum(map(len, run)) <= self._size)
                }
                sent = (count for count, entry in runs.items() if self._was_sent(_hash_of(entry)))
                if not (count := next(sent, max(runs) if batch.is_cut_off else 0)):
                    del group.spans[:at]
                    return
                yield from self.finish()
                yield from self.add(runs[count])
                yield from self.finish()
                at += count
            group.spans.clear()

    def _repeat_mark(self, content: hashlib.blake2b) -> bytes:
        """The ledger would drop a message that is the same as one before it in the file."""
        before = self._seen[content.digest()]
        return frame(_REPEAT, varint(before + 1)) if before else b""

    def _was_sent(self, content: hashlib.blake2b) -> bool:
        marked = content.copy()
        marked.update(self._repeat_mark(content))
        return marked.digest() in self._earlier


def _hash_of(content: bytes) -> hashlib.blake2b:
    return hashlib.blake2b(content, digest_size=16)


def pack(
    batches: Iterable[Batch],
    labels: dict[str, str],
    skipped: Skipped,
    is_stored: Callable[[Batch], bool] | None = None,
    size: int = _MESSAGE_BYTES,
    earlier: Container[bytes] | None = None,
) -> Iterator[bytes]:
    """A message can pass `size` by its one resource, or by having only one span.

    For a file, `earlier` has the digests of the messages that the store has been given.
    """
    replaced = {_utf8(key) for key in labels}
    added = b"".join(_attribute(key, value) for key, value in labels.items())
    packer = _Packer(size, earlier or ())
    for batch in batches:
        count = sum(len(group.spans) for group in batch.groups)
        try:
            resource = _without(replaced, batch.owner) + added if labels else batch.owner
        except ValueError as error:
            skipped.bad_spans(count, "in a damaged resource", error)
            continue
        if count and not skipped.kept:
            skipped.first_span = next(span for group in batch.groups for span in group.spans)
        skipped.kept += count
        skipped.last_resource = batch.owner or skipped.last_resource
        if is_stored and is_stored(batch):
            continue
        if earlier or (earlier is not None and batch.is_cut_off):
            yield from packer.split_off(batch, resource)
        for piece in _pieces(batch.groups, size):
            yield from packer.add(frame(FIRST, _joined(resource, piece, batch.schema_url)))
    yield from packer.finish()


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _attribute(key: str, value: str) -> bytes:
    pair = KeyValue(key=_utf8(key).decode(), value=AnyValue(string_value=_utf8(value).decode()))
    return frame(FIRST, pair.SerializeToString())


def _without(keys: set[bytes], resource: bytes) -> bytes:
    """Its attributes, which are all of a resource that the pipeline keeps, less those named."""
    return b"".join(
        frame(FIRST, pair.content)
        for pair in fields(resource)
        if pair.tag == FIRST
        and not any(f.tag == FIRST and bytes(f.content) in keys for f in fields(pair.content))
    )


def _joined(owner: bytes, children: list[bytes], schema_url: bytes) -> bytes:
    url = frame(SCHEMA_URL, schema_url) if schema_url else b""
    return b"".join([frame(FIRST, owner), *children, url])


def _pieces(groups: list[Group], most: int) -> Iterator[list[bytes]]:
    """Runs of framed ScopeSpans that each fit in a message."""
    piece: list[bytes] = []
    size = 0
    for group in groups:
        spans: list[bytes] = []
        overhead = len(group.owner) + len(group.schema_url) + _SCOPE_FRAMING_BYTES
        for span in group.spans:
            if size and size + len(span) + (0 if spans else overhead) > most:
                yield piece + _scope(group, spans)
                piece, spans, size = [], [], 0
            size += len(span) + (0 if spans else overhead)
            spans.append(span)
        piece += _scope(group, spans)
    if piece:
        yield piece


def _scope(group: Group, spans: list[bytes]) -> list[bytes]:
    return [frame(CHILD, _joined(group.owner, spans, group.schema_url))] if spans else []
