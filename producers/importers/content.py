"""A file's content, whatever it is packed and encoded in."""

import codecs
import hashlib
import io
import os
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import zstandard

from gputrail.producers.importers.prefetch import made_ahead
from gputrail.schemas.errors import TraceFileError

_CHUNK_BYTES = 1 << 20
_HEAD_BYTES = 64 << 10
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_MAX_LAYERS = 3

# The JSON parser takes this much at once.
_AHEAD_BYTES, _TASKS_AHEAD = 12 << 20, 4

_Chunks = Iterator[bytes]


class Content(io.RawIOBase):
    """Unpacked, with text as UTF-8 and no byte-order mark. It need not be a file that can seek."""

    def __init__(self, file: BinaryIO, progress: Callable[[float], None]) -> None:
        self.is_cut_off = False
        self.is_packed = False
        self._hash = hashlib.sha256()
        head, chunks = _peek(_read(file, progress))
        for _ in range(_MAX_LAYERS):
            if head.startswith((_GZIP, _ZSTD)):
                self.is_packed = True
                head, chunks = _peek(self._unpack(chunks, head.startswith(_GZIP)))
        if encoding := _wide_encoding(head):
            head, chunks = _peek(
                text.encode() for text in codecs.iterdecode(chunks, encoding, "replace")
            )
        self.head = head.removeprefix(codecs.BOM_UTF8)
        chunks = _hashed(chain([next(chunks).removeprefix(codecs.BOM_UTF8)], chunks), self._hash)
        # A thread that waited for a pipe could not be interrupted.
        self._chunks = _read_ahead(chunks) if file.seekable() else chunks
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer)
        piece = self.next_piece(len(target))
        target[: len(piece)] = piece
        return len(piece)

    def next_piece(self, max_bytes: int) -> memoryview:
        """As read(), without a copy. It is empty at the end."""
        while not self._left and (chunk := next(self._chunks, None)) is not None:
            self._left = memoryview(chunk)
        piece, self._left = self._left[:max_bytes], self._left[max_bytes:]
        return piece

    @classmethod
    @contextmanager
    def of(cls, path: Path, progress: Callable[[float], None]) -> Iterator["Content"]:
        with path.open("rb") as file:
            content = cls(file, progress)
            with closing(content._chunks):  # first, as a thread may be reading
                yield content

    def digest(self) -> str:
        """Of all the content. What has not been read yet is read, and gone."""
        for _ in self._chunks:
            pass
        return self._hash.hexdigest()

    def _unpack(self, chunks: _Chunks, is_gzip: bool) -> _Chunks:
        def start() -> Any:
            if is_gzip:
                return zlib.decompressobj(zlib.MAX_WBITS | 16)
            return zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()

        # A little at a time, since a little can unpack into very much.
        step = 1 << 14 if is_gzip else 1 << 11
        unpacker = start()
        try:
            for chunk in chunks:
                for at in range(0, len(chunk), step):
                    packed = chunk[at : at + step]
                    while packed := packed.lstrip(b"\0") if unpacker.eof else packed:
                        if unpacker.eof:  # files that were joined hold one stream after another
                            unpacker = start()
                        yield unpacker.decompress(packed)
                        packed = unpacker.unused_data
        except (zlib.error, zstandard.ZstdError) as error:
            raise TraceFileError(
                f"its compressed data is damaged ({error}); copy it again"
            ) from None
        self.is_cut_off |= not unpacker.eof


def _read(file: BinaryIO, progress: Callable[[float], None]) -> _Chunks:
    size, done = os.fstat(file.fileno()).st_size, 0
    while chunk := file.read(_CHUNK_BYTES):
        done += len(chunk)
        progress(done / max(size, done))
        yield chunk


def _hashed(chunks: _Chunks, into: Any) -> Generator[bytes, None, None]:
    for chunk in chunks:
        into.update(chunk)
        yield chunk


def _read_ahead(chunks: _Chunks) -> Generator[bytes, None, None]:
    """A thread reads, unpacks and hashes the next chunks while these are parsed."""

    def some() -> list[bytes]:
        taken, size = [], 0
        while size < _AHEAD_BYTES // _TASKS_AHEAD and (chunk := next(chunks, None)) is not None:
            taken.append(chunk)
            size += len(chunk)
        return taken

    with closing(made_ahead(some, _TASKS_AHEAD, "reader")) as batches:
        yield from chain.from_iterable(batches)


def _peek(chunks: _Chunks) -> tuple[bytes, _Chunks]:
    """The first bytes, and all the chunks again."""
    first = bytearray()
    for chunk in chunks:
        first += chunk
        if len(first) >= _HEAD_BYTES:
            break
    return bytes(first[:_HEAD_BYTES]), chain([bytes(first)], chunks)


def _wide_encoding(head: bytes) -> str | None:
    """JSON begins with a mark or with ASCII, which shows the width and order of its characters."""
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        if head[:64].decode(encoding, "replace").lstrip("\ufeff \t\r\n").startswith(("{", "[")):
            return encoding if b"\0" in head[:4] else None
    return None
