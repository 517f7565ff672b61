"""A pool of open stores, which each request borrows from."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import duckdb

from gputrail.schemas.errors import QueryError, ServerBusy
from gputrail.sinks.query.store import Store

_POOL_SIZE = 4
_WATCH_SECONDS = 0.1


class Readers:
    """Runs gputrail's own queries. Those that a user wrote go to sql/sandbox.py instead."""

    def __init__(
        self,
        open_store: Callable[[], Store],
        seconds: float,
        stopping: threading.Event,
    ) -> None:
        self._open_store = open_store
        self._seconds = seconds
        self._stopping = stopping
        self._slots = threading.Semaphore(_POOL_SIZE)
        self._idle: list[Store] = []

    @contextmanager
    def store(self) -> Iterator[Store]:
        """Waits for a free store. A block that takes too long is interrupted, with a QueryError."""
        if not self._slots.acquire(timeout=self._seconds):
            raise ServerBusy("the server is busy with other queries. Try again.")
        try:
            try:
                store = self._idle.pop()
            except IndexError:
                store = self._open_store()
            with self._time_limit(store):
                yield store
        finally:
            self._slots.release()

    @contextmanager
    def _time_limit(self, store: Store) -> Iterator[None]:
        done, deadline = threading.Event(), time.monotonic() + self._seconds

        def watch() -> None:
            # It interrupts more than once, as the block may be between two queries.
            while not done.wait(_WATCH_SECONDS):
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
