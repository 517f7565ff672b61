"""How a serving topology is captured."""

from enum import StrEnum
from typing import Self


class CaptureMechanism(StrEnum):
    """Ordered as listed. The first is the default."""

    MANAGED_COLLECTION = "managed_collection"  # each process in its own Nsight Systems session
    ENGINE_TRACE = "engine_trace"  # the serving engine's own profiler

    @classmethod
    def default(cls) -> Self:
        return next(iter(cls))

    def _distance(self, other: str) -> int:
        members = list(CaptureMechanism)
        if other not in members:
            raise TypeError(f"a CaptureMechanism has no order with {other!r}")
        return members.index(self) - members.index(CaptureMechanism(other))

    # All four comparisons are defined, since those of str would go by the alphabet.
    def __lt__(self, other: str) -> bool:
        return self._distance(other) < 0

    def __le__(self, other: str) -> bool:
        return self._distance(other) <= 0

    def __gt__(self, other: str) -> bool:
        return self._distance(other) > 0

    def __ge__(self, other: str) -> bool:
        return self._distance(other) >= 0
