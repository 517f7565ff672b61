"""What both OTLP readers find in a file, and how that becomes messages of a bounded size."""

import hashlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field

from gputrail.producers.importers.otlp.key_values import key_values
from gputrail.producers.importers.otlp.wire import CHILD, FIRST, SCHEMA_URL, fields
from gputrail.schemas.errors import TraceFileError
from gputrail.schemas.store.wire import frame, varint

MAX_SPAN_BYTES = 4_000_000

# This is larger than a recorder's batch, which must stay in one piece with its heartbeat.
_MESSAGE_BYTES = 2_000_000
_SCOPE_FRAMING_BYTES = 15
_REPEAT = 50_000 << 3 | 2  # a field that OTLP does not have, so readers pass over it
_RUN_SPANS = 64  # in each message of a batch that is cut off


def too_large(where: str) -> TraceFileError:
    return TraceFileError(
        f"a span or other value {where} is over the limit of {MAX_SPAN_BYTES // 10**6} MB. Take it "
        "out, or have its sender set OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT."
    )


@dataclass
class Group:
    """The encoded spans of one encoded scope. Each span is framed as a field."""

    scope: bytes = b""
    schema_url: bytes = b""
    spans: list[bytes] = field(default_factory=list)


@dataclass
class Batch:
    """The groups of one encoded resource."""

    resource: bytes = b""
    schema_url: bytes = b""
    groups: list[Group] = field(default_factory=list)
    is_cut_off: bool = False  # by the end of the file, which may grow


class ReadReport:
    """Counts what was kept from a file or a request, and what was report."""

    def __init__(self, check_counts: Callable[[int, int], None] | None = None) -> None:
        """`check_counts(records, resources and scopes)` gets the running totals, and may raise."""
        self._check_counts, self._records, self._containers = check_counts, 0, 0
        self.kept = self.invalid = 0  # spans
        self.first_span = self.last_resource = b""
        self.other_signals: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.first_damage: str | None = None
        self.is_cut_off = False
        self._first_faults: dict[str, str] = {}

    def count(self, records: int = 0, containers: int = 0) -> None:
        if self._check_counts:
            self._records += records
            self._containers += containers
            self._check_counts(self._records, self._containers)

    def bad_spans(self, count: int, where: str, why: object) -> None:
        self.invalid += count
        if count:
            self._add("span(s) were not valid OTLP and were skipped", count, f"{where}: {why}")

    def damage(self, unit: str, where: str, why: object) -> None:
        what = f"{unit} were damaged or not OTLP, and were skipped from the fault on"
        self.first_damage = self.first_damage or f"{where}: {why}"
        self._add(what, 1, f"{where}: {why}")

    def _add(self, what: str, count: int, example: str) -> None:
        self.faults[what] += count
        self._first_faults.setdefault(what, example)

    def notes(self) -> list[str]:
        """Describe what was skipped, for the user."""
        notes = [
            f"{count:,} {what} (the first {self._first_faults[what]})"
            for what, count in self.faults.items()
        ]
        if others := [f"{count:,} {name}(s)" for name, count in self.other_signals.items()]:
            notes.append(f"{' and '.join(others)} were skipped")
        if self.is_cut_off:
            kept = f", so only its {self.kept:,} whole span(s) were read" if self.kept else ""
            notes.append(f"the file is cut off{kept}")
        return notes


class _Packer:
    """Joins entries into messages.

    The ledger knows a message by its digest, so a message ends wherever a stored one did. A file
    that has grown thus gives its old messages again, and then new ones.
    """

    def __init__(self, size: int, stored_digests: Container[bytes]) -> None:
        self._size, self._stored_digests = size, stored_digests
        self._message, self._hash = bytearray(), _hash_of(b"")
        self._seen: Counter[bytes] = Counter()

    def add(self, entry: bytes) -> Iterator[bytes]:
        if len(self._message) + len(entry) > self._size:
            yield from self.finish()
        self._message += entry
        self._hash.update(entry)
        if self._is_stored(self._hash):
            yield from self.finish()

    def finish(self) -> Iterator[bytes]:
        if self._message:
            yield bytes(self._message) + self._repeat_mark(self._hash)
            self._seen[self._hash.digest()] += 1
            self._message, self._hash = bytearray(), _hash_of(b"")

    def split_off(self, batch: Batch, resource: bytes) -> Iterator[bytes]:
        """Take out of the batch the spans that go into messages of their own.

        A batch that is cut off is sent in short runs and single spans, without the schema URLs
        that may be still to come. When it is whole, those can be found again one after another.
        """
        for group in batch.groups:
            at = 0
            while at < len(group.spans):
                runs = {
                    count: frame(FIRST, _joined(resource, _scope(Group(group.scope), run), b""))
                    for count in (_RUN_SPANS, 1)
                    if len(run := group.spans[at : at + count]) == count
                    and (count == 1 or sum(map(len, run)) <= self._size)
                }
                sent = (count for count, entry in runs.items() if self._is_stored(_hash_of(entry)))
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

    def _is_stored(self, content: hashlib.blake2b) -> bool:
        marked = content.copy()
        marked.update(self._repeat_mark(content))
        return marked.digest() in self._stored_digests


def _hash_of(content: bytes) -> hashlib.blake2b:
    return hashlib.blake2b(content, digest_size=16)


def pack(
    batches: Iterable[Batch],
    labels: dict[str, str],
    report: ReadReport,
    is_wanted: Callable[[Batch], bool] = lambda _: True,
    stored_digests: Container[bytes] | None = None,
    size: int = _MESSAGE_BYTES,
) -> Iterator[bytes]:
    """Yield the batches as messages, with `labels` replacing the resources' attributes.

    A message passes `size` only by its resource, or when it has one span. `stored_digests` are
    those of the store's messages. They are given for a file, which may have grown since.
    """
    replaced = {key.encode() for key in labels}
    added = b"".join(frame(FIRST, pair.SerializeToString()) for pair in key_values(labels))
    packer = _Packer(size, stored_digests or ())
    for batch in batches:
        count = sum(len(group.spans) for group in batch.groups)
        try:
            resource = _without(replaced, batch.resource) + added if labels else batch.resource
        except ValueError as error:
            report.bad_spans(count, "in a damaged resource", error)
            continue
        if count and not report.kept:
            report.first_span = next(span for group in batch.groups for span in group.spans)
        report.kept += count
        report.last_resource = batch.resource or report.last_resource
        if not is_wanted(batch):
            continue
        if stored_digests or (stored_digests is not None and batch.is_cut_off):
            yield from packer.split_off(batch, resource)
        for piece in _pieces(batch.groups, size):
            yield from packer.add(frame(FIRST, _joined(resource, piece, batch.schema_url)))
    yield from packer.finish()


def _without(keys: set[bytes], resource: bytes) -> bytes:
    """Return the resource's attributes except those named. The pipeline keeps no other field."""
    return b"".join(
        frame(FIRST, pair.content)
        for pair in fields(resource)
        if pair.tag == FIRST
        and not any(f.tag == FIRST and bytes(f.content) in keys for f in fields(pair.content))
    )


def _joined(resource_or_scope: bytes, children: list[bytes], schema_url: bytes) -> bytes:
    url = frame(SCHEMA_URL, schema_url) if schema_url else b""
    return b"".join([frame(FIRST, resource_or_scope), *children, url])


def _pieces(groups: list[Group], max_bytes: int) -> Iterator[list[bytes]]:
    """Yield lists of framed ScopeSpans, each of which fits in a message."""
    piece: list[bytes] = []
    size = 0
    for group in groups:
        spans: list[bytes] = []
        overhead = len(group.scope) + len(group.schema_url) + _SCOPE_FRAMING_BYTES
        for span in group.spans:
            if size and size + len(span) + (0 if spans else overhead) > max_bytes:
                yield piece + _scope(group, spans)
                piece, spans, size = [], [], 0
            size += len(span) + (0 if spans else overhead)
            spans.append(span)
        piece += _scope(group, spans)
    if piece:
        yield piece


def _scope(group: Group, spans: list[bytes]) -> list[bytes]:
    return [frame(CHILD, _joined(group.scope, spans, group.schema_url))] if spans else []
