"""How old the store's files are, when a clock may jump or one host's may be wrong."""

import json
from contextlib import suppress
from dataclasses import replace

from gputrail.pipeline.maintenance.plan import period_ns
from gputrail.schemas.config.retention import DAY_NS, Retention
from gputrail.schemas.store.locations import Location
from gputrail.sinks.storage.backends import backend_of
from gputrail.sinks.storage.backends.backend import MAINTENANCE
from gputrail.sinks.storage.data_files import DataFile

_RECORD = f"{MAINTENANCE}/ages.json"
_LONGEST_STEP_NS = 3 * DAY_NS
_SAVE_NS = 60 * 10**9


class Ages:
    """For the process whose turn it is. Losing its record only puts expiry off.

    A jump of the clock looks the same as a long rest, so neither counts for more than one step.
    """

    def __init__(self, store: Location) -> None:
        self._backend = backend_of(store)
        try:
            saved = json.loads(self._backend.read_record(_RECORD))
            # By time of arrival, which compaction keeps.
            self._uncounted = {int(at): int(ns) for at, ns in saved["uncounted"].items()}
            self._seen_ns: int | None = int(saved["seen_ns"])
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            self._uncounted, self._seen_ns = {}, None

    def dated(
        self, files: list[DataFile], retention: Retention, now_ns: int, *, trust_clock: bool
    ) -> list[DataFile]:
        """The files with their `uncounted_ns`, oldest first. None is older than the clock says."""
        step_ns, seen_ns = period_ns(retention.spans_ns, _LONGEST_STEP_NS), self._seen_ns
        passed_ns = 0 if seen_ns is None else now_ns - seen_ns
        jump_ns = passed_ns - max(-step_ns, min(passed_ns, step_ns))

        def uncounted_ns(arrived_ns: int) -> int:
            age_ns = 0 if trust_clock else max(0, now_ns - arrived_ns)
            is_new = arrived_ns not in self._uncounted
            if seen_ns is None or (is_new and arrived_ns < seen_ns - step_ns):
                return age_ns  # it was not there last time, so its writer's clock is behind
            return max(0, min(self._uncounted.get(arrived_ns, 0) + jump_ns, age_ns))

        uncounted = {file.arrived_ns: uncounted_ns(file.arrived_ns) for file in files}
        if uncounted != self._uncounted or abs(passed_ns) > _SAVE_NS:
            self._uncounted, self._seen_ns = uncounted, now_ns
            self._save()
        files = [replace(file, uncounted_ns=uncounted[file.arrived_ns]) for file in files]
        return sorted(files, key=lambda file: file.aged_from_ns)

    def _save(self) -> None:
        saved = {"seen_ns": self._seen_ns, "uncounted": self._uncounted}
        with suppress(OSError):
            self._backend.write(_RECORD, json.dumps(saved).encode())
