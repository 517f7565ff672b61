"""A large merge in a process of its own, which only reads, and hands back the rows.

Allocators keep part of what a merge has freed, so a worker that merged for months would grow.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import pyarrow as pa

from gputrail.pipeline.maintenance.plan import Rewrite
from gputrail.pipeline.maintenance.rewrite import rewritten
from gputrail.schemas.errors import StoreError

_POLL_SECONDS = 0.1
_PIECE_BYTES = 64 << 10
_EXIT_SECONDS = 2
_NICENESS = 5


def rewritten_apart(job: Rewrite, on_wait: Callable[[], None]) -> Generator[pa.Table, None, None]:
    """The row groups of `rewritten`. `on_wait` may raise to give up."""
    ours, theirs = Pipe()
    with ours:
        with theirs:
            child = _start(theirs)
        try:
            ours.send(job)
            yield from _received(ours, on_wait)
        except (EOFError, OSError) as error:
            with suppress(subprocess.TimeoutExpired):
                child.wait(_EXIT_SECONDS)
            on_wait()
            raise StoreError(
                f"the process that merges files ended with code {child.returncode}; -9 may mean "
                "that memory ran out. The store is as it was. If gputrail was upgraded meanwhile, "
                "start this worker again."
            ) from error
        finally:
            child.kill()
            child.wait()


def _start(pipe: Connection) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", __name__]
    try:
        child = subprocess.Popen(command, stdin=pipe.fileno(), start_new_session=True)
    except OSError as error:
        raise StoreError(f"cannot start a process to merge files ({error}).") from error
    with suppress(OSError):  # on a host that is short of time or memory, all else comes first
        os.setpriority(os.PRIO_PROCESS, child.pid, os.nice(0) + _NICENESS)
        Path(f"/proc/{child.pid}/oom_score_adj").write_text("1000")
    return child


def _received(child: Connection, on_wait: Callable[[], None]) -> Iterator[pa.Table]:
    def when_ready() -> Connection:
        on_wait()
        while not child.poll(_POLL_SECONDS):
            on_wait()
        return child

    while (size := when_ready().recv()) is not None:
        if isinstance(size, StoreError):
            raise size
        rows = pa.allocate_buffer(size)  # malloc would keep up to 64 MB of these for good
        for at in range(0, size, _PIECE_BYTES):
            when_ready().recv_bytes_into(rows, at)
        yield pa.ipc.open_stream(rows).read_all()


def _serve(parent: Connection) -> None:
    """Sends each row group as its size and its pieces, and at last an error or None."""

    def end_with_parent() -> None:
        if parent.poll():
            raise EOFError

    try:
        for rows in rewritten(parent.recv(), end_with_parent):
            stream = pa.BufferOutputStream()
            with pa.ipc.new_stream(stream, rows.schema) as writer:
                writer.write_table(rows)
            encoded = memoryview(stream.getvalue())
            parent.send(len(encoded))
            for at in range(0, len(encoded), _PIECE_BYTES):
                parent.send_bytes(encoded[at : at + _PIECE_BYTES])
        parent.send(None)
    except StoreError as error:
        parent.send(error)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all; the worker ends this
    with suppress(EOFError, ConnectionError):
        _serve(Connection(sys.stdin.fileno()))
