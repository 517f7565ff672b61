"""Repairs a local Delta log after a power cut, as delta-rs does not sync its files."""

import fcntl
import json
import logging
import os
import time
from contextlib import suppress
from pathlib import Path

from gputrail.sinks.storage import delta_log
from gputrail.sinks.storage.backends.backend import LOG
from gputrail.sinks.storage.backends.folder import Folder, sync
from gputrail.sinks.storage.backends.modes import make_folder
from gputrail.sinks.storage.delta_log import ACTIONS_KEY, HINT, checkpoint_name, commit_name

log = logging.getLogger(__name__)

SET_ASIDE = "_damaged"
TORN_PREFIX = "torn-"


def repair(store: Path) -> None:
    """Set aside what a power cut tore at the log's end. Nothing acknowledged that commit."""
    with suppress(OSError):  # opening the store will say what is wrong
        if not _torn(store):
            return
        descriptor = os.open(store / LOG, os.O_RDONLY)
        try:
            # Without a lock, the slower of two would move a good commit that was made since.
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.warning(
                    "waiting for another gputrail that repairs the log of %s. If it is suspended, "
                    "resume it with `fg`, or end it.",
                    store,
                )
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            for path in _torn(store):
                aside = make_folder(store, store / SET_ASIDE)
                aside /= f"{TORN_PREFIX}{time.time_ns()}-{path.name}"
                with suppress(FileNotFoundError):
                    path.rename(aside)
                    log.warning("the log's end was torn, so %s is now %s", path.name, aside)
            sync(store / LOG)
        finally:
            os.close(descriptor)


def _torn(store: Path) -> list[Path]:
    """Returns the torn files at the log's end, or none if the log is unreadable without them."""
    commits, checkpoints = delta_log.versions(Folder(store))
    if not commits:
        return []
    torn, last = [], commits[-1]
    if not _is_whole_commit(store / commit_name(last)):
        torn.append(store / commit_name(last))
        last -= 1
        if last in commits and not _is_whole_commit(store / commit_name(last)):
            return []  # a power cut tears only one
    if checkpoints:
        newest = store / checkpoint_name(checkpoints[-1])
        if checkpoints[-1] > last or not delta_log.is_whole_checkpoint(newest.read_bytes()):
            torn = [store / HINT, newest, *torn]
            checkpoints.pop()
    needed = range(checkpoints[-1] + 1 if checkpoints else 0, last + 1)
    return torn if torn and sum(at in needed for at in commits) == len(needed) else []


def _is_whole_commit(path: Path) -> bool:
    try:
        first, *rest = [json.loads(line) for line in path.read_bytes().splitlines() if line]
        return bool(len(rest) >= first.get("commitInfo", {}).get(ACTIONS_KEY, 0))
    except (ValueError, AttributeError, TypeError):
        return False
