"""Searches for a planted secret, and for files that other users could get at."""

import stat
from contextlib import suppress

import pyarrow.parquet as pq


def _entries(folders):
    for folder in folders:
        yield from (folder, *folder.rglob("*"))


def _content(file):
    content = file.read_bytes()  # through a link too, as to a ring file
    if content.startswith(b"PAR1"):
        content += repr(pq.ParquetFile(file).read().to_pylist()).encode()
    return content


def holding(text, *folders):
    """The files that have it in their name or their content, which for Parquet is unpacked."""
    found = []
    for path in _entries(folders):
        with suppress(FileNotFoundError, IsADirectoryError):
            if text in path.name or text.encode() in _content(path):
                found.append(path)
    return found


def open_to_others(*folders):
    """The modes of the files and folders that give a group or the world any right, by path."""
    modes = {}
    for path in _entries(folders):
        with suppress(FileNotFoundError):
            modes[path] = path.stat().st_mode
    return {str(path): stat.filemode(mode) for path, mode in modes.items() if mode & 0o077}
