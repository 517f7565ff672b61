"""Runs SQL from the network in other processes, which are killed when they pass a limit.

DuckDB's own limits would not do: it does not count all of its memory, and some of its work cannot
be interrupted.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from gputrail.schemas.errors import QueryError, ServerBusy
from gputrail.sinks.web.sql.sandboxed import Job

_PROCESSES = 2
_WATCH_SECONDS = 0.01
_START_SECONDS = 60

# The beginnings of the names of the variables that a child inherits.
_INHERITED = ("PYTHON", "LD_LIBRARY_PATH", "TZ", "LANG", "LC_")
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy")
_FOR_BUCKETS = ("AWS_", "SSL_CERT_", *_PROXIES)


@dataclass(frozen=True)
class Answer:
    body: bytes
    truncated: bool


class Sandbox:
    def __init__(self, stopping: threading.Event, *, reads_bucket: bool) -> None:
        self._inherited = _INHERITED + _FOR_BUCKETS if reads_bucket else _INHERITED
        self._stopping = stopping
        self._slots = threading.Semaphore(_PROCESSES)
        self._idle: list[_Child] = []

    def run(self, job: Job, abandoned: threading.Event) -> Answer:
        """Waits for a free process, and then for its answer."""

        def check_wanted() -> None:
            if self._stopping.is_set() or abandoned.is_set():
                raise ServerBusy("the server is stopping, or the client has gone.")

        deadline = time.monotonic() + job.seconds
        while not self._slots.acquire(timeout=_WATCH_SECONDS):
            check_wanted()
            if time.monotonic() > deadline:
                raise ServerBusy("the server is busy with other SQL. Try again.")
        child = None
        try:
            check_wanted()
            child = self._take()
            outcome, body = child.run(job, check_wanted)
            if child.is_reusable():
                self._idle.append(child)
                child = None
        finally:
            if child is not None:
                child.kill()
            self._slots.release()
        if "error" in outcome:
            error = ServerBusy if outcome["is_temporary"] else QueryError
            raise error(str(outcome["error"]))
        return Answer(body, bool(outcome["truncated"]))

    def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()

    def _take(self) -> "_Child":
        while True:
            try:
                child = self._idle.pop()
            except IndexError:
                return _Child(self._inherited)
            if child.is_reusable():
                return child
            child.kill()


class _Child:
    def __init__(self, inherited: tuple[str, ...]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", Job.__module__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                # It gets no token or Kafka password, and Ctrl-C is the server's to handle.
                env={key: value for key, value in os.environ.items() if key.startswith(inherited)},
                start_new_session=True,
            )
        self._channel = Connection(ours.detach())
        try:
            started = self._channel.poll(_START_SECONDS) and self._channel.recv_bytes()
        except (EOFError, OSError):
            started = False
        if not started:
            self.kill()
            raise ServerBusy(
                "the process that runs SQL did not start. Check the server's free memory."
            )
        self._empty_bytes = self._resident_bytes()

    def run(self, job: Job, check_wanted: Callable[[], None]) -> tuple[dict[str, object], bytes]:
        deadline = time.monotonic() + job.seconds
        try:
            self._channel.send_bytes(json.dumps(asdict(job)).encode())
            while not self._channel.poll(_WATCH_SECONDS):
                check_wanted()
                if time.monotonic() > deadline:
                    raise QueryError(
                        f"the query took over {job.seconds:g} s. Narrow it, or raise "
                        "--query-seconds."
                    )
                if self._resident_bytes() - self._empty_bytes > job.memory_bytes:
                    raise QueryError(job.out_of_memory())
            return json.loads(self._channel.recv_bytes()), self._channel.recv_bytes()
        except (EOFError, OSError):
            raise QueryError("the query ended the process that ran it. Narrow it.") from None

    def is_reusable(self) -> bool:
        """Whether it lives, and has given back the memory of its last query."""
        return self._process.poll() is None and self._resident_bytes() < 2 * self._empty_bytes

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._channel.close()

    def _resident_bytes(self) -> int:
        pages = Path(f"/proc/{self._process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")
