"""Chooses an imported file's version, so that two runs, or two copies of one, are not added up."""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

_SUFFIXES = re.compile(
    r"(\.(gz|zst|zstd|json|jsonl|sqlite|sqlite3|db|nsys-rep|qdrep|trace|pt|pkl|pickle))+$", re.I
)
_RANK = re.compile(r"[-_.]*rank[-_]?\d+", re.I)
# PyTorch's handler and the serving engines name their files by a worker and a time.
_BY_WORKER = re.compile(r"\d{10}|TP-\d")


@dataclass(frozen=True)
class ImportedFile:
    """What the store knows of a file."""

    service: str
    version: str
    rank: int | None
    name: str
    folder: str  # a digest, as the path is no business of the store's readers
    content: str  # a digest too


def stem_of(path: Path) -> str:
    return _SUFFIXES.sub("", path.name) or path.name


def name_of(path: Path) -> str:
    return path.name.encode(errors="backslashreplace").decode()


def folder_of(path: Path) -> str:
    return hashlib.sha256(os.fsencode(_folder(path))).hexdigest()[:16]


def _folder(path: Path) -> Path:
    return Path(os.path.abspath(path)).parent


def default_version(
    path: Path,
    rank: int | None,
    earlier: list[ImportedFile],
    all_paths: list[Path],
    by_folder: bool = False,
) -> tuple[str, str | None]:
    """Return the version and, if another file has taken its first choice, that choice too.

    `earlier` are the stored files of its service, and `all_paths` the files of the same command.
    """
    name, folders = stem_of(path), _folder(path).parts[1:]
    if rank is None:
        others = {_folder(other).parts[1:] for other in all_paths if stem_of(other) == name}
        others.discard(folders)
        depth = next(n for n in count() if all(_last(o, n) != _last(folders, n) for o in others))
        name, folders = "/".join([*_last(folders, depth), name]), folders[: len(folders) - depth]
    elif by_folder and folders:
        name, folders = folders[-1], folders[:-1]
    elif (without_rank := _RANK.sub("", name).strip("-_.")) and not _BY_WORKER.search(name):
        name = without_rank  # the ranks of one job must share a version
    elif folders:
        name, folders = folders[-1], folders[:-1]

    def is_taken(version: str) -> bool:
        return any(
            file.version == version
            and (rank is None or file.rank in (rank, None))
            # One rank may write a file for each round of its profiler.
            and (rank is None or file.folder != here or stem_of(Path(file.name)) == stem_of(path))
            for file in earlier
        )

    here = folder_of(path)
    longer = ["/".join([*_last(folders, n), name]) for n in range(len(folders) + 1)]
    for version in longer:  # where its neighbours went
        if any((file.version, file.folder) == (version, here) for file in earlier):
            found = next(each for each in _numbered(version) if not is_taken(each))
            return found, version if found != version else None
    found = next(each for each in (*longer, *_numbered(name, len(earlier))) if not is_taken(each))
    return found, name if found != name else None


def _last(parts: tuple[str, ...], how_many: int) -> tuple[str, ...]:
    return parts[max(len(parts) - how_many, 0) :]


def _numbered(version: str, most: int = 10**9) -> Iterator[str]:
    yield version
    yield from (f"{version}-{number}" for number in range(2, most + 3))
