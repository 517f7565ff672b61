"""Reading a remote file by ranges of bytes."""

import io
import os
from collections.abc import Callable

# A request costs as much as many bytes, so a file up to this size is fetched whole.
SMALL_BYTES = 1 << 20


class RangedFile(io.RawIOBase):
    """A remote file, read on demand. `fetch` returns its bytes from a start up to an end."""

    def __init__(self, fetch: Callable[[int, int], bytes], size_bytes: int) -> None:
        self._fetch, self._size, self._at = fetch, size_bytes, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        end = self._size if size < 0 else min(self._at + size, self._size)
        if end <= self._at:
            return b""
        content = self._fetch(self._at, end)
        self._at += len(content)
        return content
