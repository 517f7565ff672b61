"""How the checker stops a process at a named step, and hears what its processes did.

A trap is a file with a step's name. The first process to reach that step renames the file to
`<step>@<its pid>` and stops itself, and the checker then kills it or lets it go on. shim.cpp does
the same for the steps in native code.
"""

import os
import signal
from collections import Counter
from pathlib import Path

VARIABLE = "FAULT_TRAPS"


class Traps:
    def __init__(self, folder):
        self.folder = Path(folder)

    def set(self, step):
        (self.folder / step).touch()

    def sprung(self, step):
        return next(self.folder.glob(f"{step}@*"), None)

    def withdraw(self, step):
        """False if a process has sprung it."""
        try:
            (self.folder / step).unlink()
        except FileNotFoundError:
            return False
        return True

    def reach(self, step, note=""):
        """For the process under test. The checker finds `note` in the sprung trap."""
        sprung = self.folder / f"{step}@{os.getpid()}"
        try:
            (self.folder / step).rename(sprung)
        except FileNotFoundError:
            return
        sprung.write_text(note)
        signal.raise_signal(signal.SIGSTOP)

    def count(self, what, times=1):
        if times:
            with (self.folder / "journal").open("a") as journal:
                journal.write(f"{what}\n" * times)

    def counts(self):
        journal = self.folder / "journal"
        return Counter(journal.read_text().splitlines() if journal.exists() else [])


def pid_in(sprung):
    return int(sprung.name.rpartition("@")[2])


def is_stopped(pid):
    try:
        status = Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False
    return status.rpartition(")")[2].split()[0] == "T"
