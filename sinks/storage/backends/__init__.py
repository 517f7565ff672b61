"""Backends hold a store's files. Each kind of place, such as a local folder or S3, has one.

To add one, for an object store that delta-rs can write to:

1. Subclass `Backend` and `Draft` from backend.py. bucket.py is the example for S3.
2. Add its URL scheme to `URL_SCHEMES` in schemas/store/locations.py, so that settings accept it.
3. Return it for that scheme from `backend_of` below.
4. Accept it beside `s3://` in `destination()` in native/recorder/session/settings.cpp. Otherwise
   imports and queries work, but recordings are addressed to the default store.
5. If it reads environment variables, add them to `_FOR_BUCKETS` in sinks/web/children.py.

DuckDB needs nothing more: for_duckdb.py reads every scheme through its backend.
"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gputrail.schemas.store.locations import Location, location_of
from gputrail.sinks.storage.backends.backend import Backend
from gputrail.sinks.storage.backends.folder import Folder

if TYPE_CHECKING:
    import pyarrow as pa


def backend_of(location: Location) -> Backend:
    """A remote backend is imported here, so that a local store does not wait for its client."""
    if isinstance(location, Path):
        return Folder(location)
    if location.scheme == "s3":
        from gputrail.sinks.storage.backends.bucket import Bucket

        return Bucket(location)
    raise NotImplementedError(f"{location.scheme}:// has no backend")


def locate(file: str) -> tuple[Backend, str]:
    """Splits a file's whole path or URL into a backend and the file's name in it."""
    found = location_of(file)
    if isinstance(found, Path):
        return Folder(found.parent), found.name
    return backend_of(replace(found, key="")), found.key


def open_file(file: str) -> "pa.NativeFile":
    backend, name = locate(file)
    return backend.open(name)
