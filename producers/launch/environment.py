"""Builds the environment in which a job and its children record, and records its start and end."""

import os

from gputrail.producers.launch.program import program_name
from gputrail.producers.launch.runs import LAUNCH_VARIABLE, new_launch
from gputrail.schemas import native
from gputrail.schemas.store import attributes

_INJECTION_VARIABLES = ("NVTX_INJECTION64_PATH", "CUDA_INJECTION64_PATH")
_RING_WITH_NO_EVENTS = "256KB"


def recording_environment(command: list[str]) -> dict[str, str]:
    """Return the variables to add to this process's own."""
    autostart = os.path.join(os.path.dirname(__file__), "autostart")
    environment = {
        "GPUTRAIL_RUN": program_name(command) or "job",  # one name for the whole job
        LAUNCH_VARIABLE: new_launch(),
        "PYTHONPATH": os.pathsep.join(filter(None, [autostart, os.getenv("PYTHONPATH")])),
    }
    for name in _INJECTION_VARIABLES:
        if not os.environ.get(name, "").strip():  # each holds one tool, and another's stays
            environment[name] = native.injection_library()
    return environment


def record_launch(added: dict[str, str]) -> None:
    """Send heartbeats for the job that got these variables, as it may record nothing itself.

    This starts threads, so it comes after the job's fork.
    """
    own = dict(os.environ)
    # The recorder reads its settings and labels once, and they must be the job's.
    os.environ.update(added, GPUTRAIL_RING_BYTES=_RING_WITH_NO_EVENTS)
    try:
        native.start(b"", b"", {attributes.LAUNCHER: True})
    finally:
        for name in os.environ.keys() - own.keys():
            del os.environ[name]
        os.environ.update(own)


def record_exit(exit_code: int, was_terminated: bool = False) -> None:
    """End the record that record_launch() began. A signal is a negative code."""
    terminated = {attributes.TERMINATED: True} if was_terminated else {}
    native.stop_before_exit({attributes.EXIT_CODE: exit_code, **terminated})
    native.stop()
