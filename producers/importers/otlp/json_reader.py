"""Walks OTLP/JSON down to its spans and parses one at a time, so damage costs only what it hits."""

import io
import re
from collections.abc import Iterator

from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from gputrail.producers.importers.otlp.batches import Batch, Group, ReadReport
from gputrail.producers.importers.otlp.json_mapping import MAX_NESTING, encode, valid_text
from gputrail.producers.importers.otlp.json_stream import CutOff, JsonStream, Malformed
from gputrail.producers.importers.otlp.wire import CHILD
from gputrail.schemas.errors import TraceFileError
from gputrail.schemas.store.wire import frame

SIGNAL_KEY = r'"resource(?:Spans|Logs|Metrics|Profiles|_spans|_logs|_metrics|_profiles)"\s*:'

_DOCUMENT = re.compile(r"\{\s*" + SIGNAL_KEY)
# Where reading goes on after a fault in a one-line document, and in a pretty-printed one.
_AFTER_LINE = re.compile(r"\n|" + _DOCUMENT.pattern)
_AFTER_PRETTY = re.compile(r"\n\{|" + _DOCUMENT.pattern)

# For each key of a request: the keys that lead to its records, and what one record is called.
_OTHER_SIGNALS = {
    "resourcelogs": (("scopelogs", "logrecords"), "log record"),
    "resourcemetrics": (("scopemetrics", "metrics"), "metric"),
    "resourceprofiles": (("scopeprofiles", "profiles"), "profile"),
}


def read_file(binary: io.BufferedReader, report: ReadReport) -> Iterator[Batch]:
    """Read one document, JSON lines, or documents that follow each other."""
    return _Reader(binary, report, is_file=True).documents()


def read_request(body: bytes, report: ReadReport) -> Iterator[Batch]:
    """Read an HTTP body. Unlike in a file, no unknown field is taken for a sign of damage."""
    return _Reader(io.BufferedReader(io.BytesIO(body)), report, is_file=False).documents()


class _Reader:
    def __init__(self, binary: io.BufferedReader, report: ReadReport, is_file: bool) -> None:
        self._json, self._report, self._is_file = JsonStream(binary), report, is_file

    def documents(self) -> Iterator[Batch]:
        while self._json.peek():
            first_line = self._json.line
            try:
                yield from self._document()
            except RecursionError:
                raise TraceFileError(
                    f"a value on line {self._json.line:,} is nested past the limit of "
                    f"{MAX_NESTING} levels. Take it out, or flatten it."
                ) from None
            except Malformed as fault:
                line = self._json.line
                has_more = self._json.skip_to(_AFTER_LINE if line == first_line else _AFTER_PRETTY)
                if isinstance(fault, CutOff) and not has_more:
                    self._report.is_cut_off = True
                else:
                    why = fault if line == first_line else f"{fault}, on line {line:,}"
                    self._report.damage("line(s) or document(s)", f"on line {first_line:,}", why)

    def _document(self) -> Iterator[Batch]:
        is_otlp, is_empty = False, True
        for key in self._keys():
            is_empty = False
            is_otlp |= key == "resourcespans" or key in _OTHER_SIGNALS
            if key == "resourcespans":
                for _ in self._items():
                    yield from self._batch()
            elif key in _OTHER_SIGNALS:
                self._count_records(*_OTHER_SIGNALS[key])
            else:
                self._json.value()
        if self._is_file and not is_otlp and not is_empty:
            raise Malformed("it has no resourceSpans")

    def _keys(self) -> Iterator[str]:
        """Yield each key in one spelling, for camelCase, snake_case and the old names alike."""
        for key in self._json.members():
            self._refuse_next_document()
            yield key.replace("_", "").lower().replace("instrumentationlibrary", "scope")

    def _items(self) -> Iterator[None]:
        for _ in self._json.items():
            self._refuse_next_document()
            yield

    def _refuse_next_document(self) -> None:
        """After a line that stops short, the next one would pass for a value with unknown keys."""
        if self._is_file and self._json.is_at(_DOCUMENT):
            raise Malformed("another document begins inside it")

    def _count_records(self, path: tuple[str, ...], name: str) -> None:
        for _ in self._items():
            if not path:
                self._json.value()
                self._report.other_signals[name] += 1
                continue
            for key in self._keys():
                if key == path[0]:
                    self._count_records(path[1:], name)
                else:
                    self._json.value()

    def _batch(self) -> Iterator[Batch]:
        """The resource may come last, so its spans wait for the end of the entry or for a fault."""
        self._report.count(containers=1)
        batch = Batch()
        try:
            for key in self._keys():
                if key == "scopespans":
                    for _ in self._items():
                        self._report.count(containers=1)
                        batch.groups.append(group := Group())
                        self._read_group(group)
                else:
                    self._read_member(batch, key)
        except Malformed as fault:
            batch.is_cut_off = isinstance(fault, CutOff)
            yield batch
            raise
        yield batch

    def _read_group(self, group: Group) -> None:
        for key in self._keys():
            if key != "spans":
                self._read_member(group, key)
                continue
            for _ in self._items():
                self._report.count(records=1)
                try:
                    group.spans.append(frame(CHILD, encode(Span, self._json.value())))
                except ValueError as error:
                    self._report.bad_spans(1, f"on line {self._json.line:,}", error)

    def _read_member(self, target: Batch | Group, key: str) -> None:
        if (parsed := self._json.value()) is None:
            return
        try:
            if key == "schemaurl":
                target.schema_url = valid_text(parsed).encode()
            elif key == "resource" and isinstance(target, Batch):
                target.resource = encode(Resource, parsed)
            elif key == "scope" and isinstance(target, Group):
                target.scope = encode(InstrumentationScope, parsed)
        except ValueError as error:
            # Spans that came before it would be stored under the wrong service or scope.
            for group in target.groups if isinstance(target, Batch) else [target]:
                self._report.bad_spans(len(group.spans), f"on line {self._json.line:,}", error)
                group.spans.clear()
            raise Malformed(error) from None
