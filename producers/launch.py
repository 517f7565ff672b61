"""The environment in which a command and all its children record, and the record of its life."""

import os
from pathlib import Path

from gputrail import _native
from gputrail.producers.program import program_name
from gputrail.producers.runs import LAUNCH_VARIABLE, new_launch
from gputrail.schemas import attributes

_INJECTION_VARIABLES = ("NVTX_INJECTION64_PATH", "CUDA_INJECTION64_PATH")


def recording_environment(command: list[str]) -> dict[str, str]:
    """The variables to add to this process's own."""
    autostart = os.path.join(os.path.dirname(__file__), "autostart")
    environment = {
        "GPUTRAIL_RUN": program_name(command) or "job",  # one name for the whole job
        LAUNCH_VARIABLE: new_launch(),
        "PYTHONPATH": os.pathsep.join(filter(None, [autostart, os.getenv("PYTHONPATH")])),
    }
    for name in _INJECTION_VARIABLES:
        if not os.environ.get(name, "").strip():  # each holds one tool, and another's stays
            environment[name] = _native.injection_library()
    return environment


def record_launch(spool: Path, environment: dict[str, str]) -> None:
    """Send heartbeats for the job that has this environment, as it may record nothing itself.

    This starts threads, so it comes after the job's fork.
    """
    given = {attributes.SERVICE: "GPUTRAIL_SERVICE", attributes.VERSION: "GPUTRAIL_VERSION"}
    given[attributes.LAUNCH] = LAUNCH_VARIABLE
    labels: dict[str, object] = {attributes.LAUNCHER: True}
    labels |= {key: environment[name] for key, name in given.items() if environment.get(name)}
    _native.start(os.fsencode(spool), os.fsencode(environment["GPUTRAIL_RUN"]), labels)


def record_exit(exit_code: int) -> None:
    """End the record that record_launch() began. A signal is a negative code."""
    _native.stop_before_exit({attributes.EXIT_CODE: exit_code})
    _native.stop()
