"""The open stores that requests take turns with."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import duckdb

from gputrail.schemas.errors import Busy, QueryError
from gputrail.sinks.store import Store


class Readers:
    """For gputrail's own queries. Those that a user wrote go to sandbox.py instead."""

    def __init__(self, open_store: Callable[[], Store], seconds: float, count: int = 4) -> None:
        self._open_store = open_store
        self._seconds = seconds
        self._turns = threading.Semaphore(count)
        self._idle: list[Store] = []

    @contextmanager
    def store(self) -> Iterator[Store]:
        """Blocks for a turn. A block that takes too long is interrupted, with a QueryError."""
        if not self._turns.acquire(timeout=self._seconds):
            raise Busy("the server is busy with other queries. Try again.")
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
        done = threading.Event()

        def watch() -> None:
            wait = self._seconds
            while not done.wait(wait):
                store.interrupt()
                wait = 0.1  # it may have been between two queries

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        except duckdb.InterruptException:
            raise QueryError(
                f"this took over {self._seconds:g} s. Choose a shorter time, or raise "
                "--query-seconds."
            ) from None
        finally:
            done.set()
            watcher.join()
            self._idle.append(store)
