"""Starts a capture's programs, and ends each of them with all its descendants."""

import os
import secrets
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gputrail.producers.captures.topology.scheduler import POLL_SECONDS, TaskFailed

_MARK = "GPUTRAIL_STARTED_BY"
_QUOTED_BYTES = 200
_SEARCHED_BYTES_AT_ONCE = 1 << 24
_KILL_SECONDS = 10


class _Process(NamedTuple):
    pid: int
    start_time: int  # a pid can be reused, but the two together are unique
    parent: int
    session: int
    mark: bytes


class Child:
    """A program in a session of its own, so that the terminal's Ctrl-C reaches only us."""

    def __init__(
        self, command: Sequence[str], log: Path, folder: Path, environment: Mapping[str, str]
    ) -> None:
        self.log = log
        self._mark = secrets.token_hex(8)
        self._searched_bytes = 0
        self._known: set[tuple[int, int]] = set()
        self._is_gone = False
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("wb") as output:
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=folder,
                    env={**environment, _MARK: self._mark},
                    start_new_session=True,
                )
        except OSError as error:
            raise TaskFailed(f"cannot run {command[0]!r}: {error}") from None

    def exit_code(self) -> int | None:
        """This does not reap it, so no other process gets its id, which is its session's too."""
        if self._process.returncode is not None:
            return self._process.returncode
        try:
            ended = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # the caller ignores SIGCHLD
            return self._process.poll()
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def how_it_ended(self) -> str:
        code = self.exit_code() or 0
        how = f"ended with code {code}" if code >= 0 else f"was killed by signal {-code}"
        return f"{how}; see {self.log}"

    def output_start(self) -> str:
        """Use this only for a tool's errors. A user's program may print secrets."""
        with self.log.open("rb") as output:
            return " ".join(output.read(_QUOTED_BYTES).decode(errors="replace").split())

    def has_printed(self, text: str) -> bool:
        wanted = text.encode()
        with self.log.open("rb") as output:
            output.seek(max(self._searched_bytes - len(wanted), 0))
            found = wanted in output.read(_SEARCHED_BYTES_AT_ONCE)
            if not found:
                self._searched_bytes = output.tell()
        return found

    def _process_tree(self, table: Sequence[_Process]) -> set[int]:
        """Return its pid and its descendants'. Several signs are needed, as workers may leave the
        session, lose their parent or overwrite their environment."""
        is_ours = self._process.returncode is None
        pids = {
            each.pid
            for each in table
            if each[:2] in self._known
            or (is_ours and each.session == self._process.pid)
            or each.mark == self._mark.encode()
        }
        while more := {each.pid for each in table if each.parent in pids} - pids:
            pids |= more
        self._known = {each[:2] for each in table if each.pid in pids}
        return pids


def remember_descendants(children: Sequence[Child]) -> None:
    """Call this before anything else may end the parents through which workers are found."""
    _living(children)


def end_all(children: Sequence[Child], seconds: float, is_urgent: Callable[[], bool]) -> set[int]:
    """Send SIGTERM, and SIGKILL after `seconds`. Returns the pids that outlived both."""
    _send(signal.SIGTERM, living := _living(children))
    deadline = time.monotonic() + seconds
    while living and time.monotonic() < deadline and not is_urgent():
        time.sleep(POLL_SECONDS)
        living = _living(children)
    deadline = time.monotonic() + _KILL_SECONDS
    while living and time.monotonic() < deadline:
        _send(signal.SIGKILL, living)
        time.sleep(POLL_SECONDS)
        living = _living(children)
    for child in children:
        child._process.poll()
        child._is_gone = not living
    return living


def _living(children: Sequence[Child]) -> set[int]:
    table = list(_processes())
    return {pid for child in children if not child._is_gone for pid in child._process_tree(table)}


def _send(number: int, pids: set[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _processes() -> Iterator[_Process]:
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        # A zombie with threads is a process whose main thread alone has ended.
        if fields and (fields[0] != b"Z" or int(fields[17]) > 1):
            mark = _read(f"/proc/{pid}/environ").partition(f"{_MARK}=".encode())[2][:16]
            yield _Process(int(pid), int(fields[19]), int(fields[1]), int(fields[3]), mark)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
