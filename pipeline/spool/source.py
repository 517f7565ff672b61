"""The spool as the worker's source, when there is no Kafka.

It has no positions: a batch is deleted once it is committed, and if we die between the two, the
ledger drops it the next time.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from gputrail.pipeline.source import Message, Source
from gputrail.pipeline.spool.files import Spool

_LOCK_TIMEOUT_SECONDS = 3


class SpoolSource(Source):
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._backlog: deque[Path] | None = None
        self._round: list[Path] = []
        self._lock = ExitStack()

    def read(self, seconds: float) -> Iterator[Message]:
        if not self._backlog:
            self._backlog = deque(self._spool.waiting())
        if self._backlog:
            self._lock.enter_context(self._spool.reader_lock(_LOCK_TIMEOUT_SECONDS))
        deadline = time.monotonic() + seconds
        while self._backlog:
            batch = self._backlog.popleft()
            if (payload := self._spool.read(batch)) is not None:
                self._round.append(batch)
                yield Message(str(batch), payload)
            if time.monotonic() >= deadline:
                return

    def acknowledge(self) -> None:
        with self._lock:
            self._spool.remove(self._round)
            self._round = []

    def rewind(self) -> None:
        with self._lock:
            self._backlog, self._round = None, []

    def caught_up(self) -> bool:
        return self._backlog is not None and not self._backlog
