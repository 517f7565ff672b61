"""Folders under build/ that one of pytest's workers fills, for all of them and for later runs."""

import fcntl
import shutil


def built_once(folder, fill):
    """Call `fill(folder)` unless that has succeeded before, and return the folder."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            fill(folder)
            (folder / "complete").touch()
    return folder
