"""The command line, run in the test's own process. That saves the second that each start takes."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
from unittest import mock

from gputrail.cli.main import app, main

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def _restoring_what_a_command_sets():
    loggers = [logging.getLogger(name) for name in ("gputrail", "kafka")]
    before = [(logger.handlers[:], logger.level) for logger in loggers]
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        yield
    finally:
        for logger, (kept, level) in zip(loggers, before, strict=True):
            logger.handlers = kept
            logger.setLevel(level)
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _redirected(name, descriptor, mode, file):
    """Point a standard stream at a file, for Python and for native code."""
    saved = os.dup(descriptor)
    os.dup2(file.fileno(), descriptor)
    try:
        with (
            open(descriptor, mode, errors="backslashreplace", closefd=False) as stream,
            mock.patch.object(sys, name, stream),
        ):
            yield
    finally:
        os.dup2(saved, descriptor)
        os.close(saved)


def run_here(arguments, folder, stdin, variables):
    """Give the exit code and the output that a process with these arguments would."""
    with contextlib.ExitStack() as files:
        given, out, err = (files.enter_context(tempfile.TemporaryFile()) for _ in range(3))
        given.write(stdin or b"")
        given.seek(0)
        with (
            _restoring_what_a_command_sets(),
            contextlib.chdir(folder),
            mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}),
            mock.patch.object(sys, "argv", ["gputrail", *arguments]),
            mock.patch.object(os, "_exit", sys.exit),
            _redirected("stdin", 0, "r", given),
            _redirected("stdout", 1, "w", out),
            _redirected("stderr", 2, "w", err),
        ):
            try:
                main()
            except SystemExit as ending:  # the command line always ends so
                code = ending.code
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(arguments, code, out.read(), err.read())


class Command:
    """Runs a command and lets its error through, for `pytest.raises`."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments):
        self._capsys.readouterr()
        with _restoring_what_a_command_sets():
            app(list(map(str, arguments)), standalone_mode=False)
        return self._capsys.readouterr()

    def json(self, *arguments):
        return json.loads(self(*arguments, "--format", "json").out)
