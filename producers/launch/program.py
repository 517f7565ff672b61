"""The name that a job has when it is given none."""

import os


def program_name(command: list[str]) -> str:
    """Return the script or module that a command line runs, or else its program."""
    for before, argument in zip(["", *command], command, strict=False):
        if before == "-m" and argument.replace(".", "_").isidentifier():
            return argument
        if argument.endswith(".py") and before != "-c":
            return os.path.basename(argument).removesuffix(".py")
    return os.path.basename(command[0]) if command else "python"
