"""Other Python environments than the tests' own, made on first use under build/tools."""

import shutil
import subprocess
import sys
from pathlib import Path

import gputrail
from gputrail.schemas import native
from tests import ROOT
from tests.support.built import built_once
from tests.support.missing import missing

VERSION = "{}.{}".format(*sys.version_info)


def environment(name, commands):
    """The folder that `commands(folder)` fill, which they are run for unless they have been."""

    def fill(folder):
        for command in commands(folder):
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr

    return built_once(ROOT / "build" / "tools" / f"{name}-py{VERSION}", fill)


def from_conda_forge(name, *packages):
    """The folder of an environment that has these packages."""

    def commands(folder):
        if not shutil.which("micromamba"):
            missing(f"{name} is fetched with micromamba, which this machine lacks")
        create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge"]
        return [[*create, "--prefix", folder, *packages]]

    return environment(name, commands)


def link_gputrail(folder):
    """Join an editable install's two halves, its sources and what was compiled, for PYTHONPATH."""
    package = folder / "gputrail"
    package.mkdir()
    for half in {Path(gputrail.__file__).parent, Path(native.PREFIX)}:
        for entry in half.iterdir():
            if entry.name != "__pycache__" and not (package / entry.name).exists():
                (package / entry.name).symlink_to(entry)
    return folder
