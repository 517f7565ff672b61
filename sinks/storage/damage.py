"""Sets aside a file that cannot be read, so that the store can be used without it."""

import logging
import time
from contextlib import suppress

import pyarrow as pa

from gputrail.schemas.errors import DamagedFile, StoreError
from gputrail.schemas.store import tables
from gputrail.schemas.store.locations import Location
from gputrail.schemas.store.losses import Loss
from gputrail.schemas.store.rows import TIERS, RowKind
from gputrail.sinks.storage.backends import backend_of
from gputrail.sinks.storage.data_files import DataFile
from gputrail.sinks.storage.delta import Advance, DeltaStore
from gputrail.sinks.storage.staging import Staging, write_errors
from gputrail.sinks.storage.torn_log import SET_ASIDE

log = logging.getLogger(__name__)


def _keep_aside(file: DataFile) -> Location | None:
    """Copies the file into `_damaged` and returns the copy, or None if the file is missing."""
    with write_errors(file.store), suppress(FileNotFoundError):
        backend_of(file.store).copy(file.relative, aside_name(file.relative))
        return file.store / aside_name(file.relative)
    return None


def aside_name(relative: str) -> str:
    kind = relative.partition("/")[0].removeprefix("row_kind=")
    return f"{SET_ASIDE}/{kind}-{relative.rpartition('/')[2]}"


def _can_be_read(file: DataFile) -> bool:
    try:
        file.check(every_page=True)
        for _ in file.row_groups():
            pass
    except DamagedFile:
        return False
    return True


def set_aside(store: DeltaStore, damage: DamagedFile) -> DataFile | None:
    """Takes the file out of the store and records the loss. Returns None if it had gone already."""
    store.refresh()
    name = damage.path.rpartition("/")[2]
    file = next((file for file in store.data_files() if file.path.name == name), None)
    if file is None:
        return None
    if _can_be_read(file):
        raise StoreError(
            f"{file.path} could not be read ({damage.why}), and now it can. It stays in the store. "
            "Check its disk."
        )
    if file.kind in TIERS:
        store.commit(Staging(store.folder), {}, lambda: True, [file])
        log.warning(
            "%s cannot be read (%s); another file has all that it held", file.path, damage.why
        )
        return file
    aside = _keep_aside(file)
    outcome = f"it is kept as {aside}" if aside else "the store goes on without it"
    reject = {
        "reason": Loss.DAMAGED_FILE.reason,
        "origin": file.relative,
        "detail": f"{damage.why}; {outcome}".encode(errors="replace").decode(),
        "message_count": 1,
        "arrived_ns": time.time_ns(),
    }
    # A commit that removes files may bring no loss, which /metrics would miss. The position makes
    # this one happen once.
    with Staging(store.folder) as staging:
        staging.write(RowKind.REJECTS, pa.Table.from_pylist([reject], tables.REJECTS))
        store.commit(staging, {f"gputrail/damaged/{name}": Advance(None, 1)}, lambda: True)
    removed = {"removed_kind": file.kind, "reason": "damaged", "row_count": file.rows}
    with Staging(store.folder) as staging:
        staging.write(RowKind.REMOVED, pa.Table.from_pylist([removed], tables.REMOVED))
        if store.commit(staging, {}, lambda: True, [file]):
            log.warning("%s cannot be read (%s); %s", file.path, damage.why, outcome)
    return file
