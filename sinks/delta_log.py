"""The files of a local Delta log: what delta-rs leaves undone, or does in an unsafe order."""

import fcntl
import json
import logging
import os
import time
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from gputrail.sinks.modes import LOG, adopt, make_folder
from gputrail.sinks.staging import sync

log = logging.getLogger(__name__)

SET_ASIDE = "_damaged"
TORN_PREFIX = "torn-"

# A commit says how many lines follow its first, as one that is cut at a line's end still parses.
ACTIONS_KEY = "gputrail.actions"

KEPT_SECONDS = 1800

_COMMIT, _CHECKPOINT, _HINT = ".json", ".checkpoint.parquet", "_last_checkpoint"


def commit_file(store: Path, version: int) -> Path:
    return store / LOG / f"{version:020}{_COMMIT}"


def _checkpoint_file(store: Path, version: int) -> Path:
    return store / LOG / f"{version:020}{_CHECKPOINT}"


def _versions(store: Path) -> tuple[list[int], list[int]]:
    """Those of the commits and those of the checkpoints, in order."""
    names = sorted(name for name in os.listdir(store / LOG) if name[:20].isdecimal())
    commits, checkpoints = (
        [int(name[:20]) for name in names if name[20:] == end] for end in (_COMMIT, _CHECKPOINT)
    )
    return commits, checkpoints


def sync_commit(store: Path, version: int) -> None:
    """delta-rs does not sync a local commit, and we delete the source's copy right after it."""
    files = commit_file(store, version), _checkpoint_file(store, version), store / LOG / _HINT
    for path in (*files, store / LOG, store):
        with suppress(FileNotFoundError):
            sync(path)


def finish_commit(store: Path, version: int) -> None:
    """For the process that made it."""
    checkpoint = _checkpoint_file(store, version)
    adopt(store, commit_file(store, version))
    sync_commit(store, version)
    if checkpoint.exists():
        adopt(store, checkpoint)
        adopt(store, store / LOG / _HINT)
        with suppress(OSError):
            _clean(store, version)


def _clean(store: Path, version: int) -> None:
    """Drop what is before an old checkpoint. The newest is never the only way to read the log."""
    limit = time.time() - KEPT_SECONDS
    old = [
        at
        for at in _versions(store)[1]
        if at < version and _checkpoint_file(store, at).stat().st_mtime < limit
    ]
    if old and _is_whole_checkpoint(_checkpoint_file(store, old[-1])):
        for name in sorted(os.listdir(store / LOG)):
            if name[:20].isdecimal() and int(name[:20]) < old[-1]:
                (store / LOG / name).unlink(missing_ok=True)


def repair(store: Path) -> None:
    """Set aside what a power cut tore at the log's end. Nothing acknowledged that commit."""
    with suppress(OSError):  # opening the store will say what is wrong
        if not _torn(store):
            return
        descriptor = os.open(store / LOG, os.O_RDONLY)
        try:
            # Or the slower of two would move the good commit that has since taken its place.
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
    """Nothing, if the log could not be read without them."""
    commits, checkpoints = _versions(store)
    if not commits:
        return []
    torn, last = [], commits[-1]
    if not _is_whole_commit(commit_file(store, last)):
        torn.append(commit_file(store, last))
        last -= 1
        if last in commits and not _is_whole_commit(commit_file(store, last)):
            return []  # a power cut tears only one
    if checkpoints:
        newest = _checkpoint_file(store, checkpoints[-1])
        if checkpoints[-1] > last or not _is_whole_checkpoint(newest):
            torn = [store / LOG / _HINT, newest, *torn]
            checkpoints.pop()
    needed = range(checkpoints[-1] + 1 if checkpoints else 0, last + 1)
    return torn if torn and sum(at in needed for at in commits) == len(needed) else []


def _is_whole_commit(path: Path) -> bool:
    try:
        first, *rest = [json.loads(line) for line in path.read_bytes().splitlines() if line]
        return bool(len(rest) >= first.get("commitInfo", {}).get(ACTIONS_KEY, 0))
    except (ValueError, AttributeError, TypeError):
        return False


def _is_whole_checkpoint(path: Path) -> bool:
    content = path.read_bytes()
    try:
        pq.read_metadata(pa.BufferReader(content))
    except (OSError, pa.ArrowInvalid):
        return False
    return True
