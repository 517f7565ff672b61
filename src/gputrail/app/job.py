"""The command under `gputrail run`, as a child that gets the signals it would get alone."""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from gputrail.schemas import native
from gputrail.schemas.errors import GputrailError

# These signals are not passed on: they cannot be caught, a process causes them itself, or they stop
# or continue it.
_OWN = "KILL STOP TSTP TTIN TTOU CONT CHLD PIPE XFSZ SEGV BUS FPE ILL TRAP SYS"
_FORWARDED = signal.valid_signals() - {signal.Signals[f"SIG{name}"] for name in _OWN.split()}
_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}

# systemd and Slurm signal a job's processes one by one, within about this long.
_GRACE_SECONDS = 0.05
_IDLE_SECONDS = 1
_ANSWER_SECONDS = 5
_PR_SET_PDEATHSIG = 1

# Linux's sigset_t and siginfo_t, as every 64-bit system has them.
_LIBC = ctypes.CDLL(None)
_AWAITED = (ctypes.c_uint64 * 16)(sum(1 << (n - 1) for n in {*_FORWARDED, signal.SIGCHLD}))
_SIGINFO_INTS, _SENDER_IN_SIGINFO = 32, 4


class CannotRun(GputrailError):
    def __init__(self, program: str, error: OSError) -> None:
        fix = f"Try: python {program}" if program.endswith(".py") else "Check its name and PATH."
        super().__init__(f"cannot run {program!r}: {error.strerror}. {fix}")
        self.exit_code = 127 if isinstance(error, FileNotFoundError) else 126  # as shells do


class Interrupted(BaseException):
    """A signal asked `run` to end after its job had."""


def _take_signal(seconds: float) -> tuple[int, int] | None:
    """Wait for a blocked signal, and return its number and its sender's pid.

    signal.sigtimedwait() returns uninitialised memory if we are stopped past its timeout, as by
    Ctrl-Z, and that would be passed on to the job as a signal.
    """
    details = (ctypes.c_int * _SIGINFO_INTS)()
    timeout = (ctypes.c_long * 2)(*divmod(round(seconds * 1e9), 10**9))
    number = _LIBC.sigtimedwait(_AWAITED, details, timeout)
    return (number, details[_SENDER_IN_SIGINFO]) if number > 0 else None


class Job:
    """Start it from the main thread, before any other thread exists. It dies if we are killed."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        # If SIGCHLD were ignored, we could not learn how the job ended.
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # Later threads inherit the mask, so each of these signals waits for sigtimedwait().
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})
        prctl, parent = _LIBC.prctl, os.getpid()

        def prepare_child() -> None:
            prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            if os.getppid() != parent:
                os.kill(os.getpid(), signal.SIGKILL)
            if on_child == signal.SIG_IGN:
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # or Python would take it
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

        try:
            self._process = subprocess.Popen(
                command, env=environment, close_fds=False, preexec_fn=prepare_child
            )
        except OSError as error:
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
            raise CannotRun(command[0], error) from error
        self._witness = _Witness(command)
        self._received: set[int] = set()

    def wait(self) -> int:
        """Returns the exit code, or minus the signal that ended it.

        Meanwhile it passes on each signal that came to us and not to the job.
        """
        held: deque[tuple[float, int]] = deque()  # each signal with the time at which it came
        witnessed: dict[int, float] = {}

        def receive(seconds: float) -> None:
            while received := _take_signal(seconds):
                number, sender = received
                # What the job sends to its parent is not for the job.
                if number != signal.SIGCHLD and sender != self._process.pid:
                    held.append((time.monotonic(), number))
                    self._received.add(number)
                seconds = 0

        with closing(self._witness):
            while self._process.poll() is None:
                due = held[0][0] + _GRACE_SECONDS - time.monotonic() if held else _IDLE_SECONDS
                receive(max(due, 0))
                asked = time.monotonic()
                seen = self._witness.ask()
                receive(0)  # so that our signals are never dated after the witness's
                witnessed |= dict.fromkeys(seen, time.monotonic())
                while held and held[0][0] + _GRACE_SECONDS <= asked:
                    came, number = held.popleft()
                    came_to_all = witnessed.get(number, float("-inf")) > came - _GRACE_SECONDS
                    if not (came_to_all and self._is_in_our_group()):
                        self._process.send_signal(number)
        receive(0)  # they were meant for the job
        return self._process.returncode

    @property
    def was_terminated(self) -> bool:
        """Whether we were told to end, other than by Ctrl-C, at which a user is watching."""
        return bool(self._received & (_ENDING - {signal.SIGINT}))

    def _is_in_our_group(self) -> bool:
        with suppress(ProcessLookupError):
            return os.getpgid(self._process.pid) == os.getpgrp()
        return True

    @contextmanager
    def afterwards(self) -> Iterator[None]:
        """Wrap the work after the job. A signal can end that work, but not change our exit code."""

        def on_signal(number: int, _: object) -> None:
            if number in _ENDING:
                raise Interrupted

        heeded = [number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN]
        before = {number: signal.signal(number, on_signal) for number in heeded}
        try:
            with suppress(Interrupted):
                signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
                yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)


class _Witness:
    """Runs native/witness/witness.cpp, which tells us the signals that the whole job got.

    It has the job's arguments, so that `pkill -f` finds both or neither.
    """

    def __init__(self, command: list[str]) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        with suppress(OSError):  # as at a limit on processes; every signal is then passed on
            self._process = subprocess.Popen(
                ["signal-witness", *command],
                executable=Path(native.PREFIX, "lib", "signal-witness"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
            )

    def ask(self) -> set[int]:
        """The signals that it was sent since it was last asked."""
        answer = b""
        if self._process and self._process.stdin and self._process.stdout:
            with suppress(OSError):
                self._process.stdin.write(b"?")
                if select.select([self._process.stdout], [], [], _ANSWER_SECONDS)[0]:
                    answer = self._process.stdout.read(4096)[-8:]
        bits = int.from_bytes(answer, sys.byteorder)
        return {number for number in _FORWARDED if bits >> (number - 1) & 1}

    def close(self) -> None:
        if self._process:
            with self._process:
                self._process.kill()
