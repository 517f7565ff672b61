"""What fills a store, and how large its size cap and its disk allow it to be."""

import json
from dataclasses import dataclass
from typing import Self

from gputrail.schemas.config.retention import ALERT_SHARE, format_size
from gputrail.schemas.store.rows import RAW, TIERS, WINDOWED, RowKind
from gputrail.sinks.storage.backends.backend import MAINTENANCE, Disk
from gputrail.sinks.storage.data_files import DataFile, Layout
from gputrail.sinks.storage.delta import DeltaStore

# Garbage collection notes here the sizes of the replaced files that it has yet to delete.
GARBAGE_RECORD = f"{MAINTENANCE}/unused.json"

# A store leaves this much of its disk free. Where others leave less, it takes half of what is left.
_FREE_SHARE = 1 / 5

# A store that is this small is not what fills a disk, so it gives up nothing for the disk's sake.
_DISK_FLOOR_BYTES = 256 << 20
_DISK_FLOOR_SHARE = 1 / 4

# In a store that is at its limit, files that wait for deletion may add this much.
_GARBAGE_SHARE = 1 / 10


def has_fine_windows(file: DataFile) -> bool:
    return file.kind in WINDOWED and file.layout is not Layout.HOURLY


@dataclass(frozen=True)
class Space:
    """A store's sizes in bytes. Node totals are left out, so that no data goes for their sake."""

    raw: int  # spans and their summaries
    windows: int  # totals in 10-second windows, and their tiers, which go with them
    totals: int  # totals by the hour, and the ledger and other records
    cap: float  # infinite if there is none
    disk_limit: float  # what the disk allows the store in all; infinite if that is not known
    disk_floor: float  # the store is never shrunk below this for the disk's sake

    @classmethod
    def of(
        cls, files: list[DataFile], cap: int | None, disk: Disk | None = None, garbage: int = 0
    ) -> Self:
        """`garbage` is the size of the replaced files that are still on the disk.

        A store with no size cap ignores its disk too.
        """
        files = [file for file in files if file.kind != RowKind.NODE_TOTALS]
        size = sum(file.size_bytes for file in files)
        raw = sum(file.size_bytes for file in files if file.kind in RAW)
        windows = sum(f.size_bytes for f in files if has_fine_windows(f) or f.kind in TIERS)
        disk_limit, disk_floor = float("inf"), float(_DISK_FLOOR_BYTES)
        if disk is not None and cap is not None:
            left_by_others = size + garbage + disk.free_bytes
            disk_limit = max(left_by_others - disk.total_bytes * _FREE_SHARE, left_by_others / 2)
            disk_floor = min(disk_floor, disk.total_bytes * _DISK_FLOOR_SHARE)
        return cls(raw, windows, size - raw - windows, cap or float("inf"), disk_limit, disk_floor)

    @property
    def size(self) -> int:
        return self.raw + self.windows + self.totals

    @property
    def limit(self) -> float:
        return min(self.cap, max(self.disk_limit, self.disk_floor))

    @property
    def garbage_limit(self) -> float:
        """Replaced files, which wait for the queries that may read them, can take this much."""
        return max(self.limit - self.size, self.limit * _GARBAGE_SHARE)

    def alert(self) -> str | None:
        """Returns a warning if the oldest totals will soon be deleted, or are being deleted."""
        if self.totals <= ALERT_SHARE * self.cap:
            return None
        return (
            f"totals that cannot be made smaller fill {self.totals / self.cap:.0%} of the store's "
            f"size cap of {format_size(int(self.cap))}. At 100% the oldest are deleted. To keep "
            "them, raise the cap: gputrail maintain --store-bytes SIZE"
        )


def space_of(store: DeltaStore, files: list[DataFile] | None = None) -> Space:
    """Measures the store as it was last refreshed, or as if it had only these files."""
    try:
        garbage_bytes = sum(json.loads(store.backend.read_record(GARBAGE_RECORD))["sizes"].values())
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        garbage_bytes = 0
    files = store.data_files() if files is None else files
    return Space.of(files, store.retention().max_bytes, store.backend.disk(), garbage_bytes)
