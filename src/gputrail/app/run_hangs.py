"""The hangs that `gputrail run` tells of while its job runs. An urgent round works them out."""

import json
import os
import threading
from contextlib import suppress

from gputrail.app.query import store_of
from gputrail.schemas.config.settings import Settings
from gputrail.sinks.reports.explain.output.shell import command_line
from gputrail.sinks.reports.hangs import describe_open_hangs
from gputrail.sinks.storage.delta_reader import store_exists

# `run` looks for no other stall meanwhile, and reads the answer only once it has all been written.
_LONGEST_SECONDS = 120
_MAX_HANGS, _MAX_CHARACTERS = 4, 1000

_RUNS_OF_LAUNCH = "SELECT DISTINCT run FROM _run_members WHERE launch = $launch ORDER BY run"


def print_hangs(settings: Settings, launch: str, hangs_command: list[str]) -> None:
    """Print one line of JSON on stdout, with the key and the text of each hang or wait."""
    if not store_exists(settings.store):
        return
    deadline = threading.Timer(_LONGEST_SECONDS, os._exit, [0])  # it is only reading
    deadline.start()
    try:
        with store_of(settings) as store:
            store.freeze()
            hangs = [
                (
                    key,
                    f"{_shortened(text)}\nFor more: {command_line([*hangs_command, '--run', run])}",
                )
                for (run,) in store.rows(_RUNS_OF_LAUNCH, {"launch": launch})
                for key, text in describe_open_hangs(store, run)
            ]
    except Exception:  # the job's log is no place for our traceback, and `hangs` gives the cause
        hangs = [("", f"A process has stalled. To see why: {command_line(hangs_command)}")]
    finally:
        deadline.cancel()
    with suppress(OSError):  # `run` may have ended
        os.write(1, f"{json.dumps(hangs[:_MAX_HANGS])}\n".encode())


def _shortened(text: str) -> str:
    return "\n".join(line[:_MAX_CHARACTERS] for line in text.splitlines())
