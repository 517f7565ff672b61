"""Folders that can be filled: each a small tmpfs, in a mount namespace of the checker's own."""

import os
import shutil
import subprocess
from contextlib import suppress

UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]
PAGE_BYTES = 4096


def can_mount(folder):
    try:
        tried = subprocess.run(
            [*UNSHARE, "mount", "-t", "tmpfs", "tmpfs", folder], capture_output=True
        )
    except FileNotFoundError:
        return False
    return tried.returncode == 0


class MountedDisk:
    def __init__(self, folder, size_bytes):
        self.folder = folder
        self._filler = folder / "filler"
        folder.mkdir()
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={size_bytes}", "tmpfs", folder], check=True
        )

    def fill(self, spare_bytes):
        """Take all the room but this much."""
        with self._filler.open("ab") as filler, suppress(OSError):  # another took some first
            wanted = shutil.disk_usage(self.folder).free - spare_bytes
            if wanted > 0:
                os.posix_fallocate(filler.fileno(), filler.tell(), wanted)

    def free(self):
        self._filler.unlink(missing_ok=True)

    def close(self, *, keep):
        """With `keep`, its files outlast the mount."""
        self.free()
        copy = self.folder.with_suffix(".copy")
        if keep:
            shutil.copytree(self.folder, copy, symlinks=True)
        subprocess.run(["umount", "--lazy", self.folder], check=True)
        if keep:
            copy.replace(self.folder)


class ShimDisk:
    """Where nothing can be mounted: shim.cpp fails each write to the folder with ENOSPC."""

    def __init__(self, folder, traps):
        self.folder = folder
        self._link = traps.folder / "full"
        folder.mkdir()

    def fill(self, spare_bytes):
        if spare_bytes <= 0 and not self._link.is_symlink():
            self._link.symlink_to(self.folder)

    def free(self):
        self._link.unlink(missing_ok=True)

    def close(self, *, keep):
        self.free()
