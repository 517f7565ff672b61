"""The environment in which a command and all its children record, with no change to them."""

import os

from gputrail import _native
from gputrail.producers.program import program_name

_INJECTION_VARIABLES = ("NVTX_INJECTION64_PATH", "CUDA_INJECTION64_PATH")


def recording_environment(command: list[str]) -> dict[str, str]:
    """The variables to add to this process's own."""
    autostart = os.path.join(os.path.dirname(__file__), "autostart")
    environment = {
        "GPUTRAIL_RUN": program_name(command) or "job",  # one name for the whole job
        "PYTHONPATH": os.pathsep.join(filter(None, [autostart, os.getenv("PYTHONPATH")])),
    }
    for name in _INJECTION_VARIABLES:
        if not os.environ.get(name, "").strip():  # each holds one tool, and another's stays
            environment[name] = _native.injection_library()
    return environment
