"""The sources' positions in a Delta log, followed from commit to commit.

delta-rs reads the log anew for each one that it is asked for, which on S3 is dozens of requests.
"""

import json

from deltalake import DeltaTable

from gputrail.sinks.storage.backends.backend import Backend
from gputrail.sinks.storage.delta_log import commit_name

_MOST_COMMITS = 50  # past this, asking anew reads less


class Positions:
    """Caches the positions, such as Kafka offsets, as of the version that `table` has."""

    def __init__(self, table: DeltaTable, backend: Backend) -> None:
        self._table, self._backend = table, backend
        self._known: dict[str, int | None] = {}
        self._version = table.version()

    def of(self, source: str) -> int | None:
        self._catch_up()
        if source not in self._known:
            self._known[source] = self._table.transaction_version(source)
        return self._known[source]

    def _catch_up(self) -> None:
        before, self._version = self._version, self._table.version()
        known, self._known = self._known, {}  # empty, unless each new commit can be read
        if not known or not 0 <= self._version - before <= _MOST_COMMITS:
            return
        try:
            for version in range(before + 1, self._version + 1):
                for line in self._backend.read(commit_name(version)).splitlines():
                    if b'"txn"' in line and (moved := json.loads(line).get("txn")):
                        known[moved["appId"]] = moved["version"]
        except (OSError, ValueError):
            return
        self._known = known
