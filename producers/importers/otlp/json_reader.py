"""Walks OTLP/JSON down to its spans and parses one at a time, so damage costs only what it hits."""

import re
from collections.abc import Iterator
from typing import BinaryIO

from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from gputrail.producers.importers.otlp.batches import Batch, Count, Group, Skipped
from gputrail.producers.importers.otlp.mapping import MAX_NESTING, TooDeep, text, to_message
from gputrail.producers.importers.otlp.scanner import CutOff, Malformed, Scanner
from gputrail.producers.importers.otlp.wire import CHILD
from gputrail.schemas.errors import TraceFileError
from gputrail.schemas.store.wire import frame

SIGNAL_KEY = r'"resource(?:Spans|Logs|Metrics|Profiles|_spans|_logs|_metrics|_profiles)"\s*:'

_DOCUMENT = re.compile(r"\{\s*" + SIGNAL_KEY)
_LINE_OR_DOCUMENT = re.compile(r"\n|" + _DOCUMENT.pattern)
_MARGIN_OR_DOCUMENT = re.compile(r"\n\{|" + _DOCUMENT.pattern)

# By the key in a request: the keys that lead to its records, and what one is called.
_OTHER_SIGNALS = {
    "resourcelogs": (("scopelogs", "logrecords"), "log record"),
    "resourcemetrics": (("scopemetrics", "metrics"), "metric"),
    "resourceprofiles": (("scopeprofiles", "profiles"), "profile"),
}


def read_batches(stream: BinaryIO, skipped: Skipped, count: Count | None = None) -> Iterator[Batch]:
    """With `count` it is a request, in which no unknown field is a sign of damage."""
    scanner = Scanner(stream)
    walk = _Walk(scanner, skipped, count)
    while scanner.peek():
        first_line = scanner.line
        try:
            yield from walk.document()
        except TooDeep:
            raise TraceFileError(
                f"a value on line {scanner.line:,} is nested past the limit of {MAX_NESTING} "
                "levels. Take it out, or flatten it."
            ) from None
        except Malformed as fault:
            line = scanner.line
            more = scanner.skip_to(_LINE_OR_DOCUMENT if line == first_line else _MARGIN_OR_DOCUMENT)
            if isinstance(fault, CutOff) and not more:
                skipped.cut_off = True
            else:
                where = f"on line {first_line:,}"
                why = fault if line == first_line else f"{fault}, on line {line:,}"
                skipped.damage("line(s) or document(s)", where, why)


class _Walk:
    def __init__(self, scanner: Scanner, skipped: Skipped, count: Count | None) -> None:
        self._scanner = scanner
        self._is_request, self._found = count is not None, count or (lambda _: None)
        self._skipped = skipped

    def document(self) -> Iterator[Batch]:
        is_otlp, is_empty = False, True
        for key in self._keys():
            is_empty = False
            if key == "resourcespans":
                is_otlp = True
                for _ in self._items():
                    yield from self._batch()
            elif key in _OTHER_SIGNALS:
                is_otlp = True
                self._count(*_OTHER_SIGNALS[key])
            else:
                self._scanner.value()
        if not (is_otlp or is_empty or self._is_request):
            raise Malformed("it has no resourceSpans")

    def _keys(self) -> Iterator[str]:
        """Each in one spelling, whether it came as camelCase or snake_case, or by its old name."""
        for key in self._scanner.names():
            self._refuse_next_document()
            yield key.replace("_", "").lower().replace("instrumentationlibrary", "scope")

    def _items(self) -> Iterator[None]:
        for _ in self._scanner.items():
            self._refuse_next_document()
            yield

    def _refuse_next_document(self) -> None:
        """After a line that stops short, the next one would pass for a value with unknown keys."""
        if not self._is_request and self._scanner.is_at(_DOCUMENT):
            raise Malformed("another document begins inside it")

    def _count(self, path: tuple[str, ...], name: str) -> None:
        for _ in self._items():
            if not path:
                self._scanner.value()
                self._skipped.signals[name] += 1
                continue
            for key in self._keys():
                if key == path[0]:
                    self._count(path[1:], name)
                else:
                    self._scanner.value()

    def _batch(self) -> Iterator[Batch]:
        """The resource may come last, so its spans wait for the end, or for a fault."""
        self._found("resource or scope")
        batch = Batch()
        try:
            for key in self._keys():
                if key == "scopespans":
                    for _ in self._items():
                        batch.groups.append(Group())
                        self._group(batch.groups[-1])
                else:
                    self._describe(batch, key)
        except Malformed as fault:
            batch.is_cut_off = isinstance(fault, CutOff)
            yield batch
            raise
        yield batch

    def _group(self, group: Group) -> None:
        self._found("resource or scope")
        for key in self._keys():
            if key != "spans":
                self._describe(group, key)
                continue
            for _ in self._items():
                self._found("span")
                parsed = self._scanner.value()
                try:
                    group.spans.append(frame(CHILD, to_message(Span, parsed).SerializeToString()))
                except TooDeep:
                    raise
                except ValueError as error:
                    self._skipped.bad_spans(1, f"on line {self._scanner.line:,}", error)

    def _describe(self, target: Batch | Group, key: str) -> None:
        parsed = self._scanner.value()
        if parsed is None:
            return
        try:
            if key == "schemaurl":
                target.schema_url = text(parsed).encode()
            elif key == "resource" and isinstance(target, Batch):
                target.owner = to_message(Resource, parsed).SerializeToString()
            elif key == "scope" and isinstance(target, Group):
                target.owner = to_message(InstrumentationScope, parsed).SerializeToString()
        except TooDeep:
            raise
        except ValueError as error:
            # Spans that came before it would be stored under the wrong service or scope.
            for group in target.groups if isinstance(target, Batch) else [target]:
                self._skipped.bad_spans(len(group.spans), f"on line {self._scanner.line:,}", error)
                group.spans.clear()
            raise Malformed(error) from None
