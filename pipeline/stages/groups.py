"""Rows grouped by their keys, and their sums and extremes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gputrail.pipeline.stages.arrays import numbers
from gputrail.schemas.store.rows import TOO_LARGE

_Ints = NDArray[np.int64]


def totals(add_up: Callable[[NDArray[Any]], NDArray[Any]], values: NDArray[Any]) -> NDArray[Any]:
    """Adds the values up. A sum of integers that would overflow is TOO_LARGE instead."""
    sums = add_up(values)
    if values.dtype == np.int64 and int(values.max(initial=0)) * len(values) >= TOO_LARGE:
        upper_half = add_up(values >> 32) + (add_up(values & 0xFFFF_FFFF) >> 32)
        sums[upper_half >= 2**31] = TOO_LARGE
    return sums


def _factorise(values: pa.Array) -> tuple[_Ints, int]:
    """Gives each distinct value a code, NULL included. Also returns how many codes there are."""
    if values.null_count == len(values):
        return np.zeros(len(values), np.int64), min(len(values), 1)
    if not pa.types.is_dictionary(values.type):
        values = values.dictionary_encode()
    size = len(values.dictionary)
    return numbers(values.indices, size).astype(np.int64), size + (values.null_count > 0)


class Groups:
    """Rows grouped by their keys. Text is never hashed again: the decoder's codes are the keys."""

    def __init__(self, keys: list[pa.Array]) -> None:
        combined, combinations = _factorise(keys[0])
        for key in keys[1:]:
            codes, size = _factorise(key)
            if size == 1:
                continue
            if combinations * size >= 2**63:
                combined, combinations = _factorise(pa.array(combined))
            combined, combinations = combined * size + codes, combinations * size
        self.of_row, self.size = _factorise(pa.array(combined))

    def reduce(self, operation: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
        result = np.zeros(self.size, values.dtype)
        if operation is not np.add:
            result[self.of_row] = values  # any member will do to start from
        operation.at(result, self.of_row, values)
        return result

    def total(self, values: NDArray[Any]) -> NDArray[Any]:
        return totals(lambda some: self.reduce(np.add, some), values)

    def count(self, flags: pa.Array) -> _Ints:
        return np.bincount(self.of_row[flags.to_numpy(zero_copy_only=False)], minlength=self.size)

    def sum_of_known(self, values: pa.Array) -> pa.Array:
        """Sums each group's values. A group that has only NULLs gets NULL."""
        if values.null_count == len(values):
            return pa.nulls(self.size, values.type)
        sums = self.total(numbers(values, 0))
        return pa.array(
            sums, mask=self.count(values.is_valid()) == 0 if values.null_count else None
        )

    def extreme_of_known(self, operation: np.ufunc, values: pa.Array) -> pa.Array:
        neutral = TOO_LARGE if operation is np.minimum else -TOO_LARGE - 1
        known = self.count(values.is_valid()) > 0
        return pa.array(self.reduce(operation, numbers(values, neutral)), mask=~known)
