"""The files of a Delta log: what delta-rs leaves undone, or does in an unsafe order."""

import time
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq

from gputrail.sinks.storage.backends.backend import LOG, Place

# A commit says how many lines follow its first, as one that is cut at a line's end still parses.
ACTIONS_KEY = "gputrail.actions"

KEPT_SECONDS = 1800

HINT = f"{LOG}/_last_checkpoint"
_COMMIT, _CHECKPOINT = ".json", ".checkpoint.parquet"


def commit_name(version: int) -> str:
    return f"{LOG}/{version:020}{_COMMIT}"


def checkpoint_name(version: int) -> str:
    return f"{LOG}/{version:020}{_CHECKPOINT}"


def versions(place: Place) -> tuple[list[int], list[int]]:
    """Those of the commits and those of the checkpoints, in order."""
    names = sorted(name for name in place.names(LOG) if name[:20].isdecimal())
    commits, checkpoints = (
        [int(name[:20]) for name in names if name[20:] == end] for end in (_COMMIT, _CHECKPOINT)
    )
    return commits, checkpoints


def sync_commit(place: Place, version: int) -> None:
    """delta-rs does not sync a local commit, and we delete the source's copy right after it."""
    place.sync([commit_name(version), checkpoint_name(version), HINT])


def finish_commit(place: Place, version: int) -> None:
    """For the process that made it."""
    place.adopt(commit_name(version))
    sync_commit(place, version)
    with suppress(OSError):
        if place.status(checkpoint_name(version)):
            place.adopt(checkpoint_name(version))
            place.adopt(HINT)
            _clean(place, version)


def _clean(place: Place, version: int) -> None:
    """Drop what is before an old checkpoint. The newest is never the only way to read the log."""
    limit_ns = time.time_ns() - KEPT_SECONDS * 10**9
    for at in reversed(versions(place)[1]):
        status = place.status(checkpoint_name(at)) if at < version else None
        if status and status.modified_ns < limit_ns:
            if is_whole_checkpoint(place.read(checkpoint_name(at))):
                names = (name for name in sorted(place.names(LOG)) if name[:20].isdecimal())
                place.delete(f"{LOG}/{name}" for name in names if int(name[:20]) < at)
            return


def is_whole_checkpoint(content: bytes) -> bool:
    try:
        pq.read_metadata(pa.BufferReader(content))
    except (OSError, pa.ArrowInvalid):
        return False
    return True
