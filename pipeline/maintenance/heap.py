"""Gives a merge's memory back to the system. Allocators would keep it, and a worker grow."""

import ctypes

import pyarrow as pa


def release_unused() -> None:
    """Call it from the thread that merged, as Arrow's allocator keeps a heap for each thread."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # NumPy's and delta-rs's, in glibc
        trim(0)
