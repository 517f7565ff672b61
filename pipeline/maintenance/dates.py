"""The date from which each file's age counts. It is its arrival, unless a clock was wrong."""

import json
from contextlib import suppress
from dataclasses import replace

from gputrail.schemas.config.retention import DAY_NS, HOUR_NS
from gputrail.sinks.storage.backends.backend import MAINTENANCE
from gputrail.sinks.storage.data_files import DataFile
from gputrail.sinks.storage.delta import DeltaStore

# A clock that moves further than this between two rounds of maintenance is taken to have jumped.
_LONGEST_PAUSE_NS = 180 * DAY_NS
# A file is dated when it is begun, so its commit may come after a round that has a later time.
_LONGEST_COMMIT_NS = DAY_NS

_RECORD = f"{MAINTENANCE}/dates.json"
_SAVE_NS = 60 * 10**9


def dated_files(store: DeltaStore, now_ns: int, *, trust_clock: bool) -> list[DataFile]:
    """Returns the store's files with their dates, oldest first. It needs the maintenance lock."""
    try:
        saved = json.loads(store.backend.read_record(_RECORD))
        last_ns = int(saved["clock_ns"])
        known = {int(arrived): int(date) for arrived, date in saved["dates"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        last_ns, known = store.created_ns, {}
    # The dates move with a jump. Only its whole hours count as the jump, so that time still passes
    # while hosts with different clocks take turns.
    passed_ns = now_ns - last_ns
    jump_ns = round(passed_ns / HOUR_NS) * HOUR_NS if abs(passed_ns) > _LONGEST_PAUSE_NS else 0

    dates = {}  # by time of arrival, which a file keeps when it is merged or rewritten
    for arrived_ns in {file.arrived_ns for file in store.data_files()}:
        if arrived_ns in known:
            date_ns = known[arrived_ns] + jump_ns
        elif last_ns + jump_ns - _LONGEST_COMMIT_NS <= arrived_ns <= now_ns:
            date_ns = max(arrived_ns, min(last_ns + jump_ns, now_ns))
        else:  # it has come since the last round, whatever its writer's clock said
            date_ns = now_ns
        dates[arrived_ns] = min(date_ns, arrived_ns) if trust_clock else date_ns

    if dates != known or abs(passed_ns) > _SAVE_NS:
        with suppress(OSError):  # a full disk must not stop retention
            store.backend.write(_RECORD, json.dumps({"clock_ns": now_ns, "dates": dates}).encode())
    files = (replace(f, skew_ns=dates[f.arrived_ns] - f.arrived_ns) for f in store.data_files())
    return sorted(files, key=lambda file: file.date_ns)
