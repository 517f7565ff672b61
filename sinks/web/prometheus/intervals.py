"""The length of a union of intervals that come in any order, in bounded memory."""

import copy

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

_COARSE_BLOCKS = 1024


def _union(start: Ints, end: Ints, idle: Ints) -> Ints:
    order = np.argsort(start, kind="stable")
    start, reached = start[order], np.maximum.accumulate(end[order])
    firsts = np.flatnonzero(np.append(True, start[1:] > reached[:-1]))
    lasts = np.append(firsts[1:], len(start)) - 1
    return np.stack([start[firsts], reached[lasts], np.add.reduceat(idle[order], firsts)])


def _length(blocks: Ints) -> int:
    return int((blocks[1] - blocks[0] - blocks[2]).sum())


class IntervalUnion:
    """Keeps disjoint blocks in order, each a start, an end and the idle time within.

    The newest blocks are solid. Older ones are joined, and no longer say where in them the idle
    time lies. Work that falls there counts for the least that it can have added, which for a long
    kernel, or a late batch that fills a gap, is nearly all that it did add.
    """

    def __init__(self) -> None:
        self._blocks: Ints = np.zeros((3, 1), np.int64)

    def add(self, start: Ints, end: Ints, solid_blocks: int) -> int:
        """Returns by how much the union grew."""
        new = _union(start, end, np.zeros_like(start))
        reach = np.searchsorted(self._blocks[1], new[0, 0])
        earlier, old = self._blocks[:, :reach], self._blocks[:, reach:]
        before = _length(old)

        lengths = np.append(0, np.cumsum(new[1] - new[0]))
        begun = np.searchsorted(new[0], old[:2])
        overhang = np.maximum(np.append(0, new[1])[begun] - old[:2], 0)
        to_start, to_end = lengths[begun] - overhang
        idle = np.minimum(old[2], old[1] - old[0] - (to_end - to_start))

        merged = _union(*np.hstack([np.stack([old[0], old[1], idle]), new]))
        self._blocks = np.hstack([earlier, merged])
        self._coarsen(solid_blocks)
        return _length(merged) - before

    def growth_from(self, start: Ints, end: Ints) -> int:
        """Returns by how much these would grow the union, without adding them."""
        return copy.copy(self).add(start, end, solid_blocks=2**62)

    def _coarsen(self, solid_blocks: int) -> None:
        size = self._blocks.shape[1] - solid_blocks
        if size <= 4 * _COARSE_BLOCKS:
            return
        start, end, idle = self._blocks[:, :size]
        gaps = start[1:] - end[:-1]
        # The widest gaps stay open, and so do others at even distances.
        widest = np.argpartition(gaps, -_COARSE_BLOCKS)[-_COARSE_BLOCKS:] + 1
        even = np.searchsorted(start, np.linspace(start[1], start[-1], _COARSE_BLOCKS))
        firsts = np.unique(np.concatenate([[0, 1], widest, np.minimum(even, size - 1)]))
        lasts = np.append(firsts[1:], size) - 1
        busy = np.add.reduceat(end - start - idle, firsts)
        coarse = np.stack([start[firsts], end[lasts], end[lasts] - start[firsts] - busy])
        self._blocks = np.hstack([coarse, self._blocks[:, size:]])
