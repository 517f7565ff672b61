"""The open stores that requests take turns with."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import duckdb

from gputrail.schemas.errors import QueryError, ServerBusy
from gputrail.sinks.query.store import Store


class Readers:
    """For gputrail's own queries. Those that a user wrote go to sandbox.py instead."""

    def __init__(
        self,
        open_store: Callable[[], Store],
        seconds: float,
        stopping: threading.Event | None = None,
        count: int = 4,
    ) -> None:
        self._open_store = open_store
        self._seconds = seconds
        self._stopping = stopping or threading.Event()
        self._turns = threading.Semaphore(count)
        self._idle: list[Store] = []

    @contextmanager
    def store(self) -> Iterator[Store]:
        """Blocks for a turn. A block that takes too long is interrupted, with a QueryError."""
        if not self._turns.acquire(timeout=self._seconds):
            raise ServerBusy("the server is busy with other queries. Try again.")
        try:
            try:
                store = self._idle.pop()
            except IndexError:
                store = self._open_store()
            with self._limited(store):
                yield store
        finally:
            self._turns.release()

    @contextmanager
    def _limited(self, store: Store) -> Iterator[None]:
        done, deadline = threading.Event(), time.monotonic() + self._seconds

        def watch() -> None:
            # More than once, as the block may be between two queries.
            while not done.wait(0.1):
                if time.monotonic() > deadline or self._stopping.is_set():
                    store.interrupt()

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        except duckdb.InterruptException:
            if self._stopping.is_set():
                raise ServerBusy("the server is stopping.") from None
            raise QueryError(
                f"this took over {self._seconds:g} s. Choose a shorter time, or raise "
                "--query-seconds."
            ) from None
        finally:
            done.set()
            watcher.join()
            self._idle.append(store)
