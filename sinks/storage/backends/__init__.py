"""The files of a store, wherever it is. All that differs between a disk and S3 is in here."""

from pathlib import Path

import pyarrow as pa

from gputrail.schemas.store.locations import Location, S3Path, location_of
from gputrail.sinks.storage.backends.backend import Backend
from gputrail.sinks.storage.backends.folder import Folder


def backend_of(location: Location) -> Backend:
    if isinstance(location, S3Path):
        from gputrail.sinks.storage.backends.bucket import (
            Bucket,  # a local store need not wait for this
        )

        return Bucket(location)
    return Folder(location)


def open_file(file: str) -> pa.NativeFile:
    """By its whole path or URL."""
    found = location_of(file)
    if isinstance(found, Path):
        return Folder(found.parent).open(found.name)
    return backend_of(S3Path(found.bucket)).open(found.key)
