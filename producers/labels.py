"""Who a process is: the resource attributes that each of its batches carries."""

import os
import sys

from gputrail import _native
from gputrail.schemas import attributes, recorder_settings

# The innermost launcher comes first: torchrun and mpirun are often started by Slurm.
_RANK_VARIABLES = (
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "MV2_COMM_WORLD_RANK",
    "SLURM_PROCID",
)


def program_name(command: list[str]) -> str:
    """The script or module that a command line runs, or else its program."""
    for before, argument in zip(["", *command], command, strict=False):
        if before == "-m" and argument.replace(".", "_").isidentifier():
            return argument
        if argument.endswith(".py") and before != "-c":
            return os.path.basename(argument).removesuffix(".py")
    return os.path.basename(command[0]) if command else "python"


def _otel_attributes() -> dict[str, object]:
    listed = os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
    if "%" in listed:
        from urllib.parse import unquote as decode
    else:
        decode = str  # type: ignore[assignment]
    pairs = (entry.partition("=") for entry in listed.split(","))
    return {decode(key.strip()): decode(value.strip()) for key, equals, value in pairs if equals}


def _rank() -> int | None:
    values = (os.environ.get(name, "").strip() for name in _RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), None)


def labels_from_environment() -> dict[str, object]:
    named = {
        attributes.SERVICE: recorder_settings.variable("service")
        or os.environ.get("OTEL_SERVICE_NAME", "").strip(),
        attributes.VERSION: recorder_settings.variable("version"),
    }
    return _otel_attributes() | {key: value for key, value in named.items() if value}


def resource(process: str, given: dict[str, object]) -> dict[str, object]:
    """The attributes of this process. `given` overrides the environment."""
    identity: dict[str, object] = {
        attributes.FORMAT: _native.MESSAGE_FORMAT,
        attributes.PROCESS: process,
        attributes.SOURCES: ["python"],
    }
    defaults: dict[str, object] = {
        attributes.SERVICE: program_name(sys.orig_argv),
        attributes.VERSION: None,
        attributes.INSTANCE: process,
        attributes.HOST: os.uname().nodename,
        attributes.PID: os.getpid(),
        attributes.RANK: _rank(),
    }
    # The identity is first so that the size limit never cuts it, and last so that it wins.
    merged = identity | defaults | labels_from_environment() | given | identity
    return {str(key): value for key, value in merged.items() if value is not None}
