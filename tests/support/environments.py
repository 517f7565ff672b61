"""Other Python environments than the tests' own, made on first use under build/tools."""

import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

import gputrail
from gputrail.schemas import native

ROOT = Path(__file__).parents[2]
VERSION = "{}.{}".format(*sys.version_info)


def environment(name, commands):
    """The folder that `commands(folder)` fill, which they are run for unless they have been."""
    folder = ROOT / "build" / "tools" / f"{name}-py{VERSION}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            for command in commands(folder):
                done = subprocess.run(command, capture_output=True, text=True)
                assert done.returncode == 0, done.stdout + done.stderr
            (folder / "complete").touch()
    return folder


def link_gputrail(folder):
    """Join an editable install's two halves, its sources and what was compiled, for PYTHONPATH."""
    package = folder / "gputrail"
    package.mkdir()
    for half in {Path(gputrail.__file__).parent, Path(native.PREFIX)}:
        for entry in half.iterdir():
            if entry.name != "__pycache__" and not (package / entry.name).exists():
                (package / entry.name).symlink_to(entry)
    return folder
