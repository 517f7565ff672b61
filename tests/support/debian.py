"""Unpacks packages from the machine's own apt sources into build/tools, without root."""

import fcntl
import platform
import re
import shutil
import subprocess
from pathlib import Path

from tests import ROOT
from tests.support.missing import missing

TOOLS = ROOT / "build" / "tools"


def unpacked(name, packages, dependencies):
    """The root of the packages' files and, if asked, of those they need that are not installed."""
    root = TOOLS / name
    TOOLS.mkdir(parents=True, exist_ok=True)
    with (TOOLS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.exists():
            if shutil.which("apt-get") is None:
                missing(f"{name} is fetched with apt-get, which this machine lacks")
            work = TOOLS / "unpacking"
            shutil.rmtree(work, ignore_errors=True)
            for archive in _download(work, packages, dependencies):
                _run(["dpkg", "-x", archive, work / "root"], work)
            (work / "root").rename(root)
            shutil.rmtree(work)
    return root


def _download(work, packages, dependencies):
    for folder in ("sources", "lists/partial", "archives/partial"):
        (work / folder).mkdir(parents=True)
    _copy_sources_with_non_free(work / "sources")
    settings = {
        "Dir::Etc::SourceList": "/dev/null",
        "Dir::Etc::SourceParts": work / "sources",
        "Dir::State::Lists": work / "lists",
        "Dir::Cache": work,
        "Dir::Cache::Archives": work / "archives",
        "Debug::NoLocking": "true",
    }
    apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
    fetch = ["install", "--download-only", "--reinstall", "--no-install-recommends"]
    _run([*apt, "update"], work)
    _run([*apt, *(fetch if dependencies else ["download"]), *packages], work / "archives")
    return sorted(work.glob("archives/*.deb"))


def _copy_sources_with_non_free(folder):
    ubuntu = platform.freedesktop_os_release()["ID"] == "ubuntu"
    more = "universe multiverse" if ubuntu else "non-free"
    apt = Path("/etc/apt")
    patterns = "sources.list", "sources.list.d/*.list", "sources.list.d/*.sources"
    for source in (found for pattern in patterns for found in apt.glob(pattern)):
        text = re.sub(r"(?m)^((?:deb|Components:).* main)\b", rf"\1 {more}", source.read_text())
        (folder / source.name).write_text(text)


def _run(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode != 0:
        missing(f"{command[0]} failed: {done.stderr.strip()}")
