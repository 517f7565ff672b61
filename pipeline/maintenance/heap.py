"""Giving a merge's memory back, so that a worker's size does not follow its largest merge."""

import ctypes

import pyarrow as pa


def release_unused() -> None:
    """From the thread that merged: Arrow's allocator keeps a heap for each."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # NumPy's and delta-rs's, in glibc
        trim(0)
