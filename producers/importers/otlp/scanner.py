"""A cursor over JSON text of any length, which holds little more than the value being read."""

import codecs
import re
from collections.abc import Iterator
from json import JSONDecodeError
from typing import BinaryIO

from gputrail.producers.importers.otlp.batches import MAX_SPAN_BYTES, too_large
from gputrail.producers.importers.otlp.mapping import PARSER, TooDeep

_AHEAD = 1 << 16
_LONGEST_WORD = 12  # a parser that stops this near the end may have met half a literal or escape
_SPACE = re.compile("[ \t\r\n\ufeff]*")  # files that were joined may each have a byte-order mark


class Malformed(Exception):
    """The text at the cursor is not what must come there."""


class CutOff(Malformed):
    """The text ends too soon."""


class Scanner:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text = ""
        self._at = 0
        self._ended = False
        self._line = 1
        self._counted_to = 0

    @property
    def line(self) -> int:
        self._line += self._text.count("\n", self._counted_to, self._at)
        self._counted_to = self._at
        return self._line

    def peek(self) -> str:
        """The next character that is not a space; empty at the end."""
        while True:
            if spaces := _SPACE.match(self._text, self._at):
                self._at = spaces.end()
            if self._at < len(self._text) or self._ended:
                return self._text[self._at : self._at + 1]
            self._load(_AHEAD)

    def value(self) -> object:
        """Parse the next value. If that fails, the cursor stays at its start."""
        self.peek()
        ahead = _AHEAD
        while True:
            self._load(ahead)
            try:
                value, end = PARSER.raw_decode(self._text, self._at)
                break
            except JSONDecodeError as error:
                near_end = error.pos >= len(self._text) - _LONGEST_WORD
                if not near_end and not error.msg.startswith("Unterminated"):
                    raise Malformed("it is not valid JSON") from None
            except RecursionError:
                raise TooDeep from None
            except (ArithmeticError, ValueError):
                raise Malformed("a number is too long") from None
            ahead = 2 * (len(self._text) - self._at)
            if ahead > 2 * MAX_SPAN_BYTES:
                raise too_large(f"on line {self.line:,}")
            if self._ended:
                raise CutOff("it ends too soon")
        if self._text[end - 1] == '"' and self._text[end : end + 1].isalpha():
            raise Malformed("a string is not closed")  # that quote opens the next document's key
        if end - self._at > MAX_SPAN_BYTES:
            raise too_large(f"on line {self.line:,}")
        self._at = end
        return value

    def names(self) -> Iterator[str]:
        """Walk an object. The caller reads each key's value."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                raise self._expected("a key")
            key = str(self.value())
            self._take(":")
            yield key

    def items(self) -> Iterator[None]:
        """Walk a list, for which null may stand. The caller reads each item."""
        if self.peek() == "n":
            self.value()
            return iter(())
        return self._members("[", "]")

    def is_at(self, pattern: re.Pattern[str]) -> bool:
        self.peek()
        self._load(_AHEAD)
        return pattern.match(self._text, self._at) is not None

    def skip_to(self, pattern: re.Pattern[str]) -> bool:
        """Move to the pattern's next match, which must be short, or else to the end."""
        while (found := pattern.search(self._text, self._at)) is None and not self._ended:
            self._at = max(self._at, len(self._text) - 256)
            self._load(_AHEAD)
        self._at = found.start() if found else len(self._text)
        return found is not None

    def _members(self, opening: str, closing: str) -> Iterator[None]:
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

    def _load(self, ahead: int) -> None:
        held = len(self._text) - self._at
        if held >= ahead or self._ended:
            return
        parts = [self._text[self._at :]]
        while held < ahead + _AHEAD and not self._ended:
            chunk = self._stream.read(_AHEAD)
            self._ended = not chunk
            parts.append(self._decoder.decode(chunk, self._ended))
            held += len(parts[-1])
        self._line = self.line
        self._text, self._at, self._counted_to = "".join(parts), 0, 0
