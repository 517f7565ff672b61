import json
import logging

import pytest

from gputrail.cli.main import app


class Command:
    """The command line in this process, which saves the second that each start takes."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments):
        loggers = [logging.getLogger(name) for name in ("gputrail", "kafka")]
        before = [(logger.handlers[:], logger.level) for logger in loggers]
        self._capsys.readouterr()
        try:
            app(list(map(str, arguments)), standalone_mode=False)
        finally:
            for logger, (handlers, level) in zip(loggers, before, strict=True):
                logger.handlers = handlers
                logger.setLevel(level)
        return self._capsys.readouterr()

    def json(self, *arguments):
        return json.loads(self(*arguments, "--format", "json").out)


@pytest.fixture
def command(capsys):
    return Command(capsys)
