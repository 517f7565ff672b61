"""A cursor over JSON text of any length. The standard library parses each value that is asked for.

It steps through the outer objects and lists itself, so it holds little more than one such value.
"""

import io
import json
import re
from collections.abc import Iterator
from decimal import Decimal

from gputrail.producers.importers.otlp.batches import MAX_SPAN_BYTES, too_large

_DECODER = json.JSONDecoder(parse_float=Decimal)  # so that a time such as 1.7e18 stays exact
_BUFFER_CHARACTERS = 1 << 16
_LONGEST_TOKEN = 12  # a parser that stops this near the end may have met half a literal or escape
_LONGEST_MATCH = 256  # of a pattern that is searched for
_NOT_SPACE = re.compile("[^ \t\r\n\ufeff]")  # files that were joined may each have a BOM


class Malformed(Exception):
    """The text at the cursor is not what must come there."""


class CutOff(Malformed):
    """The text ends too soon."""


class JsonStream:
    def __init__(self, binary: io.BufferedReader) -> None:
        self._file = io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)), "replace", "")
        self._text, self._at, self._has_ended = "", 0, False
        self._line, self._lines_counted_to = 1, 0

    @property
    def line(self) -> int:
        self._line += self._text.count("\n", self._lines_counted_to, self._at)
        self._lines_counted_to = self._at
        return self._line

    def peek(self) -> str:
        """Skip spaces and return the next character, or "" at the end."""
        return self._text[self._at] if self.skip_to(_NOT_SPACE) else ""

    def skip_to(self, pattern: re.Pattern[str]) -> bool:
        """Move to the pattern's next match. If there is none, move to the end and return False."""
        while (found := pattern.search(self._text, self._at)) is None and not self._has_ended:
            self._at = max(self._at, len(self._text) - _LONGEST_MATCH)
            self._buffer(_BUFFER_CHARACTERS)
        self._at = found.start() if found else len(self._text)
        return found is not None

    def is_at(self, pattern: re.Pattern[str]) -> bool:
        self.peek()
        self._buffer(_LONGEST_MATCH)
        return pattern.match(self._text, self._at) is not None

    def value(self) -> object:
        """Parse the next value. If that fails, the cursor stays at its start."""
        self.peek()
        self._buffer(_BUFFER_CHARACTERS)
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                is_near_end = error.pos >= len(self._text) - _LONGEST_TOKEN
                if not is_near_end and not error.msg.startswith("Unterminated"):
                    raise Malformed("it is not valid JSON") from None
            except (ArithmeticError, ValueError):
                raise Malformed("a number is too long") from None
            if (buffered := len(self._text) - self._at) > MAX_SPAN_BYTES:
                raise too_large(f"on line {self.line:,}")
            if self._has_ended:
                raise CutOff("it ends too soon")
            self._buffer(2 * buffered)
        if self._text[end - 1] == '"' and self._text[end : end + 1].isalpha():
            raise Malformed("a string is not closed")  # that quote opens the next document's key
        if end - self._at > MAX_SPAN_BYTES:
            raise too_large(f"on line {self.line:,}")
        self._at = end
        return value

    def members(self) -> Iterator[str]:
        """Yield an object's keys. The caller reads each key's value."""
        for _ in self._elements("{", "}"):
            if self.peek() != '"':
                raise self._expected("a key")
            key = str(self.value())
            self._take(":")
            yield key

    def items(self) -> Iterator[None]:
        """Yield once for each item of a list, which the caller reads. null is an empty list."""
        if self.peek() == "n":
            self.value()
        else:
            yield from self._elements("[", "]")

    def _elements(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self._at += 1
                yield
        self._take(closing)

    def _take(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._expected(f"`{mark}`")
        self._at += 1

    def _expected(self, what: str) -> Malformed:
        return Malformed(f"expected {what}") if self.peek() else CutOff("it ends too soon")

    def _buffer(self, wanted: int) -> None:
        """Have at least this many characters after the cursor, unless the file ends first."""
        if len(self._text) - self._at < wanted and not self._has_ended:
            more = self._file.read(wanted)
            self._has_ended, self._line = len(more) < wanted, self.line
            self._text, self._at, self._lines_counted_to = self._text[self._at :] + more, 0, 0
