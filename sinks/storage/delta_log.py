"""The files of a Delta log: what delta-rs leaves undone, or does in an unsafe order."""

import time
from contextlib import suppress

from gputrail.sinks.storage.backends.backend import LOG, Backend

# A commit says how many lines follow its first, as one that is cut at a line's end still parses.
ACTIONS_KEY = "gputrail.actions"

KEPT_SECONDS = 1800

HINT = f"{LOG}/_last_checkpoint"
_COMMIT, _CHECKPOINT = ".json", ".checkpoint.parquet"
_PARQUET_MARK, _ZEROES = b"PAR1", bytes(512)


def commit_name(version: int) -> str:
    return f"{LOG}/{version:020}{_COMMIT}"


def checkpoint_name(version: int) -> str:
    return f"{LOG}/{version:020}{_CHECKPOINT}"


def versions(backend: Backend) -> tuple[list[int], list[int]]:
    """Returns the versions of the log's commits and those of its checkpoints, in order."""
    names = sorted(name for name in backend.names(LOG) if name[:20].isdecimal())
    commits, checkpoints = (
        [int(name[:20]) for name in names if name[20:] == end] for end in (_COMMIT, _CHECKPOINT)
    )
    return commits, checkpoints


def sync_commit(backend: Backend, version: int) -> None:
    """delta-rs does not sync a local commit, and we delete the source's copy right after it."""
    backend.sync([commit_name(version), checkpoint_name(version), HINT])


def finish_commit(backend: Backend, version: int) -> None:
    """Syncs a commit that this process has made. If it came with a checkpoint, cleans the log."""
    backend.set_permissions(commit_name(version))
    sync_commit(backend, version)
    with suppress(OSError):
        if backend.status(checkpoint_name(version)):
            backend.set_permissions(checkpoint_name(version))
            backend.set_permissions(HINT)
            _clean(backend, version)


def _clean(backend: Backend, version: int) -> None:
    """Deletes what precedes an old checkpoint. It leaves two, in case the newest is damaged."""
    limit_ns = time.time_ns() - KEPT_SECONDS * 10**9
    for at in reversed(versions(backend)[1]):
        status = backend.status(checkpoint_name(at)) if at < version else None
        if status and status.modified_ns < limit_ns:
            if is_whole_checkpoint(backend.read(checkpoint_name(at))):
                names = (name for name in sorted(backend.names(LOG)) if name[:20].isdecimal())
                backend.delete(f"{LOG}/{name}" for name in names if int(name[:20]) < at)
            return


def is_whole_checkpoint(content: bytes) -> bool:
    """A power cut leaves a file short, or with zeroes in place of whole pages of its disk."""
    footer_bytes = int.from_bytes(content[-8:-4], "little")
    has_marks = content.startswith(_PARQUET_MARK) and content.endswith(_PARQUET_MARK)
    footer_pages = content[-(8 + footer_bytes + len(_ZEROES)) :]
    return has_marks and 0 < footer_bytes < len(content) and _ZEROES not in footer_pages
