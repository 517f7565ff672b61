"""Files and folders that only their user can use, whatever the umask."""

import os
from pathlib import Path


def make_private_folder(folder: Path) -> None:
    """Makes new parents private too, as whoever may write in one could replace the folder."""
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
    except FileNotFoundError:
        if folder.parent == folder:
            raise
        make_private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def private_opener(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def write_private_file(path: Path, content: bytes) -> None:
    with open(path, "wb", opener=private_opener) as file:
        file.write(content)
