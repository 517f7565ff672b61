"""How the user would call gputrail again, for the commands that we suggest."""

import os
import shutil
import sys

from gputrail.schemas.config.settings import Settings, flag_of, variable_of


def own_command(name: str, settings: Settings, *passed_on: str) -> list[str]:
    """The command's words, with a flag for each of these settings that was given as a flag."""
    words = ["gputrail"] if shutil.which("gputrail") else [sys.executable, "-m", "gputrail"]
    words.append(name)
    for setting in passed_on:
        value = str(getattr(settings, setting))
        if setting in settings.given and value != os.environ.get(variable_of(setting)):
            words += [flag_of(setting), value]
    return words
