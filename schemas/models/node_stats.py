"""NodeStats: the totals of one node."""

from datetime import timedelta
from operator import index
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer, WithJsonSchema

_SECOND_NS = 1_000_000_000


def _nanoseconds(duration: object) -> int:
    if isinstance(duration, timedelta):
        return duration // timedelta(microseconds=1) * 1000
    if isinstance(duration, dict) and duration.keys() == {"secs", "nanos"}:
        parts = duration["secs"], duration["nanos"]
        if all(type(part) is int and part >= 0 for part in parts):
            return int(parts[0] * _SECOND_NS + parts[1])
    elif hasattr(duration, "__index__") and not isinstance(duration, bool):
        return index(duration)
    raise ValueError(
        f"{duration!r} is not a duration; give whole nanoseconds, a timedelta, "
        'or {"secs": ..., "nanos": ...}'
    )


def _secs_and_nanos(duration_ns: int) -> dict[str, int]:
    return {"secs": duration_ns // _SECOND_NS, "nanos": duration_ns % _SECOND_NS}


Count = Annotated[int, Field(ge=0)]

# Whole nanoseconds in Python, because timedelta stops at microseconds; serde's Duration in JSON.
Duration = Annotated[
    Count,
    BeforeValidator(_nanoseconds),
    PlainSerializer(_secs_and_nanos, when_used="json"),
    WithJsonSchema(
        {
            "type": "object",
            "properties": {
                "secs": {"type": "integer", "minimum": 0},
                "nanos": {"type": "integer", "minimum": 0, "maximum": _SECOND_NS - 1},
            },
            "required": ["secs", "nanos"],
            "additionalProperties": False,
        }
    ),
]


def _sum_of_measured(left: int | None, right: int | None) -> int | None:
    return None if left is None and right is None else (left or 0) + (right or 0)


class NodeStats(BaseModel):
    """The totals of a node: anything named that executes, such as a range or a kernel."""

    execution_count: Count = Field(default=0, description="Times executed.")
    total_time: Duration = Field(default=0, description="The time of all executions.")
    min_time: Duration = Field(default=0, description="The shortest execution; 0 if none.")
    max_time: Duration = Field(default=0, description="The longest execution; 0 if none.")
    memory_allocated: Count = Field(
        default=0, description="Bytes allocated over all executions, nested ranges included."
    )
    peak_memory: Count = Field(default=0, description="The most bytes allocated by one execution.")
    cache_misses: Count | None = Field(default=None, description="The sum; null if never measured.")
    flops: Count | None = Field(default=None, description="The sum; null if never measured.")

    def record_execution(self, duration: int | timedelta, memory: int = 0) -> None:
        """Count an execution of `duration` (an int is nanoseconds) that allocated `memory`."""
        duration_ns, memory = _nanoseconds(duration), index(memory)
        if duration_ns < 0 or memory < 0:
            raise ValueError("an execution's duration and memory cannot be negative")
        self.min_time = min(self.min_time, duration_ns) if self.execution_count else duration_ns
        self.max_time = max(self.max_time, duration_ns)
        self.execution_count += 1
        self.total_time += duration_ns
        self.memory_allocated += memory
        self.peak_memory = max(self.peak_memory, memory)

    def avg_time(self) -> int:
        """The mean in whole nanoseconds; 0 if there was no execution."""
        return self.total_time // self.execution_count if self.execution_count else 0

    def time_variance(self) -> int:
        """The longest execution less the shortest, in nanoseconds."""
        return self.max_time - self.min_time

    def is_hot(self, threshold: int) -> bool:
        return self.execution_count >= threshold

    def performance_score(self) -> float:
        """A blend of time, peak memory and count. It mostly follows the count."""
        return (
            0.5 * (self.total_time / 1e9)
            + 0.3 * (self.peak_memory / 1e6)
            + 0.2 * self.execution_count
        )

    def merge(self, other: "NodeStats") -> "NodeStats":
        """The totals of both, as a new object. Neither is changed."""
        executed = [side for side in (self, other) if side.execution_count]
        return NodeStats(
            execution_count=self.execution_count + other.execution_count,
            total_time=self.total_time + other.total_time,
            min_time=min((side.min_time for side in executed), default=0),
            max_time=max(self.max_time, other.max_time),
            memory_allocated=self.memory_allocated + other.memory_allocated,
            peak_memory=max(self.peak_memory, other.peak_memory),
            cache_misses=_sum_of_measured(self.cache_misses, other.cache_misses),
            flops=_sum_of_measured(self.flops, other.flops),
        )
