"""Claims on files, by which the workers of one store share its merges.

A claim is a lease. Two workers that do claim one file only repeat each other's work, as a commit
fails if a file that it replaces has gone.
"""

import json
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from gputrail.pipeline.maintenance.garbage import GarbageCollector
from gputrail.sinks.storage.backends.backend import MAINTENANCE, Backend, renewing
from gputrail.sinks.storage.data_files import DataFile
from gputrail.sinks.storage.delta import DeltaStore
from gputrail.sinks.storage.staging import write_errors

LEASE_SECONDS = 60.0

_PREFIX, _SUFFIX = "claim-", ".json"


@dataclass
class Claim:
    name: str
    sizes: dict[str, int]  # of its files, by their names in the store
    has_expired: bool = False
    is_kept: bool = False  # for the holder of the maintenance lock, which deletes replaced files


def read_claims(backend: Backend) -> list[Claim]:
    claims = []
    with write_errors(backend.location):
        names = [name for name in backend.names(MAINTENANCE) if name.startswith(_PREFIX)]
        for name in (f"{MAINTENANCE}/{name}" for name in names if name.endswith(_SUFFIX)):
            sizes = {}
            with suppress(FileNotFoundError, ValueError, TypeError, AttributeError):
                sizes = {file: int(size) for file, size in json.loads(backend.read(name)).items()}
            if status := backend.status(name):
                age_ns = abs(time.time_ns() - status.modified_ns)
                claims.append(Claim(name, sizes, has_expired=age_ns > LEASE_SECONDS * 1e9))
    return claims


def claimed_files(claims: Iterable[Claim]) -> set[str]:
    return {file for claim in claims if not claim.has_expired for file in claim.sizes}


def collect_claims(
    store: DeltaStore, claims: list[Claim], garbage: GarbageCollector
) -> list[Claim]:
    """Retires the files that other workers have replaced, and returns the claims still in use."""
    in_use, live = store.relative_paths() if claims else set(), []
    for claim in claims:
        if replaced := {name: size for name, size in claim.sizes.items() if name not in in_use}:
            garbage.retire_sizes(replaced, time.time_ns())
        if replaced or claim.has_expired:
            with write_errors(store.folder):
                store.backend.delete([claim.name])
        else:
            live.append(claim)
    return live


@contextmanager
def claiming(backend: Backend, files: list[DataFile]) -> Iterator[Claim | None]:
    """Yields None if another worker has just claimed any of the files. Both may then give way."""
    name = f"{MAINTENANCE}/{_PREFIX}{uuid.uuid4().hex}{_SUFFIX}"
    claim = Claim(name, {file.relative: file.size_bytes for file in files})
    renew = partial(backend.write, name, json.dumps(claim.sizes).encode())
    with write_errors(backend.location):
        renew()
    try:
        others = claimed_files(other for other in read_claims(backend) if other.name != name)
        with renewing(renew, LEASE_SECONDS / 4):
            yield claim if others.isdisjoint(claim.sizes) else None
    finally:
        if not claim.is_kept:
            with suppress(OSError):
                backend.delete([name])
