"""Claims on files, by which the workers of one store share its merges.

A claim is a lease. Two workers that do claim one file only repeat each other's work, as a commit
fails if a file that it replaces has gone.
"""

import json
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from gputrail.sinks.storage.backends.backend import MAINTENANCE, Backend, renewing
from gputrail.sinks.storage.data_files import DataFile
from gputrail.sinks.storage.staging import write_errors

LEASE_SECONDS = 60.0

_PREFIX = f"{MAINTENANCE}/claim-"


def claimed_files(backend: Backend, own_claim: str | None = None) -> set[str]:
    """The names of the files that others have claimed. It deletes the claims that have expired."""
    files: set[str] = set()
    with write_errors(backend.location):
        for name in (f"{MAINTENANCE}/{name}" for name in backend.names(MAINTENANCE)):
            if not name.startswith(_PREFIX) or name == own_claim:
                continue
            status = backend.status(name)
            if status and abs(time.time_ns() - status.modified_ns) > LEASE_SECONDS * 1e9:
                backend.delete([name])
            else:
                with suppress(FileNotFoundError, ValueError, TypeError):
                    files.update(json.loads(backend.read(name)))
    return files


@contextmanager
def claiming(backend: Backend, files: list[DataFile]) -> Iterator[bool]:
    """Yields False if another worker has just claimed any of the files. Both may then give way."""
    name, names = f"{_PREFIX}{uuid.uuid4().hex}.json", [file.relative for file in files]
    renew = partial(backend.write, name, json.dumps(names).encode())
    with write_errors(backend.location):
        renew()
    try:
        with renewing(renew, LEASE_SECONDS / 4):
            yield claimed_files(backend, name).isdisjoint(names)
    finally:
        with suppress(OSError):
            backend.delete([name])
