"""What a store keeps, and for how long. It is saved in the store, so that all its users agree."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from gputrail.schemas import native

HOUR_NS = 3600 * 10**9
DAY_NS = 24 * HOUR_NS

FOREVER, NO_LIMIT = "forever", "none"

# The retention that a new store is given, by the name of each setting.
NEW_STORE = {
    "keep_spans": "30d",
    "keep_windows": "14d",
    "keep_rollups": "400d",
    "store_bytes": "100GB",
}

# Users are told when the totals that cannot be made smaller fill this much of the size cap.
ALERT_SHARE = 0.8

_UNIT_NS = {"h": HOUR_NS, "d": DAY_NS, "w": 7 * DAY_NS, "y": 365 * DAY_NS}
_LEAST_BYTES = 16 << 20


def parse_age_ns(text: str) -> int | None:
    """Parses an age such as 30d. Minutes are not allowed, as 6m could be meant as six months."""
    if text.strip().lower() == FOREVER:
        return None
    found = re.fullmatch(r"([0-9]{1,5}) ?([hdwy])", text.strip().lower())
    if not found or int(found[1]) == 0:
        raise ValueError(f"{text!r} is not an age; write it like 12h, 30d, 8w, 2y or {FOREVER}")
    return int(found[1]) * _UNIT_NS[found[2]]


def parse_cap_bytes(text: str) -> int | None:
    if text.strip().lower() == NO_LIMIT:
        return None
    size = native.parse_bytes(text)
    if size is None or size < _LEAST_BYTES:
        raise ValueError(f"{text!r} is not a size of 16MB or more; write it like 500GB or none")
    return size


@dataclass(frozen=True)
class Retention:
    """How long each kind of data is kept, and the size cap. None means no limit."""

    spans_ns: int | None = None
    windows_ns: int | None = None
    rollups_ns: int | None = None
    max_bytes: int | None = None

    @classmethod
    def of(cls, saved: Mapping[str, str]) -> Self:
        """Parses the saved settings. Totals are kept at least as long as their spans."""
        spans, windows, rollups = (
            parse_age_ns(saved.get(name, FOREVER))
            for name in ("keep_spans", "keep_windows", "keep_rollups")
        )
        rollups = None if spans is None or rollups is None else max(spans, rollups)
        return cls(spans, windows, rollups, parse_cap_bytes(saved.get("store_bytes", NO_LIMIT)))

    def __str__(self) -> str:
        size = "no size cap"
        if self.max_bytes is not None:
            size = f"a size cap of {format_size(self.max_bytes)}"
        return (
            f"raw spans {_format_age(self.spans_ns)}, 10-second windows "
            f"{_format_age(self.windows_ns)} and totals {_format_age(self.rollups_ns)}, with {size}"
        )


def format_size(size: int) -> str:
    for unit, unit_bytes in (("GB", 1 << 30), ("MB", 1 << 20)):
        if size >= unit_bytes:
            return f"{size / unit_bytes:,.1f}".removesuffix(".0") + f" {unit}"
    return f"{size:,} B"


def _format_age(age_ns: int | None) -> str:
    if age_ns is None:
        return FOREVER
    return f"for {age_ns // HOUR_NS}h" if age_ns % DAY_NS else f"for {age_ns // DAY_NS}d"
