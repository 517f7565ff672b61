"""The spool as the worker's source, when there is no Kafka.

It has no positions: a batch is deleted once it is committed, and if we die between the two, the
ledger drops it the next time.
"""

import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

from gputrail.pipeline.source import Message
from gputrail.pipeline.spool import LEFT_TO_SHIPPER, Spool
from gputrail.schemas.errors import SpoolError
from gputrail.sinks.delta import Advance

log = logging.getLogger(__name__)

_STUCK_SECONDS = 30


class SpoolSource:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._backlog: deque[Path] | None = None
        self._round: list[Path] = []
        self._turn = ExitStack()

    def read(self, seconds: float) -> Iterator[Message]:
        if not self._backlog:
            self._backlog = deque(self._waiting())
        if self._backlog and not self._take_turn(self._backlog[0]):
            self._backlog.clear()
        deadline = time.monotonic() + seconds
        while self._backlog:
            batch = self._backlog.popleft()
            if (payload := self._spool.read(batch)) is not None:
                self._round.append(batch)
                yield Message(str(batch), payload)
            if time.monotonic() >= deadline:
                return

    def _waiting(self) -> list[Path]:
        return self._spool.waiting()

    def _take_turn(self, first: Path) -> bool:
        self._turn.enter_context(self._spool.turn())
        return True

    def advances(self) -> Mapping[str, Advance]:
        return {}

    def acknowledge(self) -> None:
        with self._turn:
            self._spool.remove(self._round)
            self._round = []

    def rewind(self) -> None:
        with self._turn:
            self._backlog, self._round = None, []

    def caught_up(self) -> bool:
        return self._backlog is not None and not self._backlog


class SharedSpoolSource(SpoolSource):
    """For a server, which is left on: it gives way to a shipper, and waits for no other reader."""

    def __init__(self, spool: Spool) -> None:
        super().__init__(spool)
        self._is_shipped = False
        self._held_up: tuple[Path, float] | None = None

    def _waiting(self) -> list[Path]:
        was_shipped, self._is_shipped = self._is_shipped, self._spool.has_shipper()
        if self._is_shipped and not was_shipped:
            log.warning(LEFT_TO_SHIPPER)
        if self._is_shipped or not (waiting := self._spool.waiting()):
            self._held_up = None
            return []
        return waiting

    def _take_turn(self, first: Path) -> bool:
        try:
            self._turn.enter_context(self._spool.turn(wait=False))
        except SpoolError as error:
            if not isinstance(error.__cause__, BlockingIOError):
                raise
        else:
            self._held_up = None
            return True
        if self._held_up is None or not self._held_up[0].exists():
            self._held_up = first, time.monotonic()
        return False

    @property
    def trouble(self) -> str | None:
        if self._held_up is None or time.monotonic() - self._held_up[1] < _STUCK_SECONDS:
            return None
        return (
            f"another gputrail command holds {self._spool.folder}/reader.lock and takes nothing "
            "from the spool. Let it go on, or end it."
        )
