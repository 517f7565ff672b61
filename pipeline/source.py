"""What the worker reads from: the spool or Kafka."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from gputrail.schemas.losses import Loss
from gputrail.sinks.delta import Advance

# The stages take about this much OTLP at a time, which bounds their memory.
CHUNK_BYTES = 16 << 20
CHUNK_MESSAGES = 10_000


@dataclass(frozen=True, slots=True)
class Message:
    origin: str  # where it lay: a file, or a partition and offset
    payload: bytes


@dataclass(frozen=True, slots=True)
class Reject:
    """Messages that will not be stored as spans."""

    loss: Loss
    origin: str
    detail: str
    payload: bytes | None = None
    message_count: int = 1


class Source(Protocol):
    """Gives messages in rounds. Each round ends with acknowledge() or rewind()."""

    def read(self, seconds: float) -> Iterator[Message | Reject]:
        """The messages of one round. May block, and ends after about `seconds`."""

    def advances(self) -> Mapping[str, Advance] | None:
        """The positions to commit with this round, or None if it must be thrown away."""

    def acknowledge(self) -> None:
        """The store has this round for good."""

    def rewind(self) -> None:
        """The store has not taken this round: give it again."""

    def caught_up(self) -> bool:
        """Whether all that was waiting when reading began is in the store."""


def chunks(items: Iterator[Message | Reject]) -> Iterator[list[Message | Reject]]:
    chunk: list[Message | Reject] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += len(item.payload or b"")
        if size >= CHUNK_BYTES or len(chunk) >= CHUNK_MESSAGES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
