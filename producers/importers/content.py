"""A file's content, whatever it is packed and encoded in."""

import codecs
import hashlib
import io
import os
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, BinaryIO

import zstandard

from gputrail.schemas.errors import TraceFileError

_CHUNK_BYTES = 1 << 20
_HEAD_BYTES = 64 << 10
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_MAX_LAYERS = 3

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
        self._chunks = chunks
        self._left = memoryview(next(chunks).removeprefix(codecs.BOM_UTF8))
        self._hash.update(self._left)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._left:
            chunk = next(self._chunks, None)
            if chunk is None:
                return 0
            self._hash.update(chunk)
            self._left = memoryview(chunk)
        target = memoryview(buffer)
        size = min(len(target), len(self._left))
        target[:size], self._left = self._left[:size], self._left[size:]
        return size

    def digest(self) -> str:
        """Of all the content. What has not been read yet is read, and gone."""
        for chunk in self._chunks:
            self._hash.update(chunk)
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
