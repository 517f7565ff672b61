"""The permissions of a local store. Each new file takes its mode from the log's folder."""

import grp
import os
import stat
from contextlib import suppress
from pathlib import Path

from gputrail.schemas.errors import StoreError
from gputrail.sinks.storage.backends.backend import LOG, MAINTENANCE

_OURS = LOG, "row_kind=", MAINTENANCE, "_damaged"


def set_permissions(store: Path, path: Path) -> None:
    """Errors are ignored, as the file may be another user's, or its file system have no modes."""
    with suppress(OSError):
        mode = stat.S_IMODE((store / LOG).stat().st_mode)
        path.chmod(mode if path.is_dir() else mode & 0o666)


def make_folder(store: Path, folder: Path) -> Path:
    if not folder.is_dir():
        if folder.parent != store:
            make_folder(store, folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        set_permissions(store, folder)
    return folder


def share(store: Path, group: str) -> None:
    """Let a group read and write it. A server's spool and a user's own files stay as they are."""
    try:
        number = int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except (KeyError, ValueError):
        raise StoreError(f"there is no group {group!r}. `id` lists yours.") from None
    try:
        for parent, folders, names in os.walk(store):
            if Path(parent) == store:
                for listed in (folders, names):
                    listed[:] = [name for name in listed if name.startswith(_OURS)]
            for path in (Path(parent).resolve(), *(Path(parent, name) for name in names)):
                with suppress(FileNotFoundError):
                    if not path.is_symlink():
                        os.chown(path, -1, number)
                        path.chmod(0o2770 if path.is_dir() else 0o660)
    except (OSError, OverflowError) as error:
        raise StoreError(
            f"cannot share the store with {group!r} ({error}). Run this as the owner of its files, "
            "and name a group that `id` lists."
        ) from error
