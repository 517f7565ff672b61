"""What a store knows of a capture, and of the processes that could have answered one."""

import re
import time
from collections.abc import Collection

from gputrail.schemas.errors import QueryError
from gputrail.schemas.models.capture_requests import Answer, Status
from gputrail.sinks.query.store import Store

SILENT = "seems live, but may be suspended, or have no shipper relaying"

_RECENT_NS = 30_000_000_000
_SKEW_NS = 300_000_000_000  # a batch that seems older than this is part of a backlog
_LISTING = 'gputrail sql "select capture_id, service, mechanism, status from captures"'


def find_capture(store: Store, prefix: str) -> str:
    """Return the id of the only capture whose id begins with `prefix`."""
    prefix = prefix.strip().lower()
    if not re.fullmatch(r"[0-9a-f]{1,16}", prefix):
        raise QueryError(f"{prefix!r} is not a capture's id. List them with: {_LISTING}")
    found = store.rows(
        "SELECT DISTINCT capture_id FROM captures WHERE starts_with(capture_id, ?) LIMIT 2",
        [prefix],
    )
    if len(found) != 1:
        amount = "several captures" if found else "no capture"
        raise QueryError(f"the store has {amount} with the id {prefix}. List them with: {_LISTING}")
    return str(found[0][0])


def finished_processes(store: Store, capture_id: str) -> set[str]:
    query = "SELECT process FROM captures WHERE capture_id = ? AND status != 'running'"
    return {process for (process,) in store.rows(query, [capture_id])}


def live_processes(
    store: Store, here: Collection[str], since_ns: int, *, in_fleet: bool
) -> list[Answer]:
    """Make a `silent` answer for each process that was running by `since_ns` and still is.

    A process is running if it is among those `here` or, with `in_fleet`, if its batches arrive.
    """
    rows = store.sql(
        """
        SELECT process, service, version, host, pid, rank FROM _processes
        WHERE ended IS NULL AND first_seen_ns < $since_ns
          AND regexp_full_match(process, '[0-9a-f]{32}')
          AND (list_contains($here::VARCHAR[], process) OR $in_fleet AND process IN (
              SELECT process FROM _batches
              WHERE sequence IS NOT NULL
                AND arrived_ns > $now_ns - $recent_ns AND last_ns > $now_ns - $skew_ns
          ))
        """,
        {
            "here": list(here),
            "since_ns": since_ns,
            "in_fleet": in_fleet,
            "recent_ns": _RECENT_NS,
            "skew_ns": _SKEW_NS,
            "now_ns": time.time_ns(),
        },
    )
    return [
        Answer(status=Status.SILENT, detail=SILENT, **dict(zip(rows.columns, row, strict=True)))
        for row in rows.fetchall()
    ]
