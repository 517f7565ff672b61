"""File readers for gzip and zstd. Each reads one member after another, and raises EOFError if the
data is cut off."""

import gzip
import io
import sys
import zlib

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DAMAGED_DATA_ERRORS = (gzip.BadGzipFile, zlib.error, zstd.ZstdError)


def open_gzip(packed: io.BufferedIOBase) -> io.BufferedIOBase:
    return gzip.GzipFile(fileobj=packed, mode="rb")


def open_zstd(packed: io.BufferedIOBase, window_bits: int = 27) -> io.BufferedIOBase:
    """The reader may take 2**window_bits bytes of memory. The default is zstd's own."""
    return zstd.ZstdFile(packed, options={zstd.DecompressionParameter.window_log_max: window_bits})
