"""Garbage collection: files that the log does not name are marked now, and deleted later."""

import json
import uuid
from collections.abc import Iterable
from contextlib import suppress
from operator import itemgetter

from gputrail.schemas.config.retention import DAY_NS, HOUR_NS
from gputrail.sinks.storage.backends.backend import MAINTENANCE
from gputrail.sinks.storage.damage import aside_name
from gputrail.sinks.storage.data_files import DataFile
from gputrail.sinks.storage.delta import Advance, DeltaStore
from gputrail.sinks.storage.file_names import OUR_NAME
from gputrail.sinks.storage.space import GARBAGE_RECORD, space_of
from gputrail.sinks.storage.staging import CONDEMNED, Staging, write_errors
from gputrail.sinks.storage.torn_log import SET_ASIDE, TORN_PREFIX

# A query may be reading a file that a commit has removed. One that no commit is known to have had,
# a stray, may be part of a commit that is still to come.
RETIRED_NS = HOUR_NS
STRAY_NS = DAY_NS

# In a store that is short of space, a removed file waits only this long.
_LEAST_RETIRED_NS = 60 * 10**9

_BARRIER = "gputrail/sweeps"
_HANDED_OVER = f"{MAINTENANCE}/replaced-"


def hand_over(store: DeltaStore, replaced: Iterable[DataFile]) -> None:
    """For a worker without the lock: the next sweep retires the files that its commit replaced."""
    sizes = json.dumps({file.relative: file.size_bytes for file in replaced})
    with write_errors(store.folder):
        store.backend.write(f"{_HANDED_OVER}{uuid.uuid4().hex}.json", sizes.encode())


class GarbageCollector:
    """Use it under the maintenance lock. If its record is lost, files are only deleted later."""

    def __init__(self, store: DeltaStore) -> None:
        self._store, self._backend = store, store.backend
        try:
            saved = json.loads(self._backend.read_record(GARBAGE_RECORD))
            self._retired, self._strays = (
                {name: int(at) for name, at in saved[part].items()}
                for part in ("retired", "strays")
            )
            self._sizes = {name: int(size) for name, size in saved.get("sizes", {}).items()}
            self._seen: tuple[str, int] | None = str(saved["store"]), int(saved["version"])
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            self._retired, self._strays, self._sizes, self._seen = {}, {}, {}, None

    def retire(self, files: Iterable[DataFile], now_ns: int) -> None:
        self._retire({file.relative: file.size_bytes for file in files}, now_ns)

    def _take_over(self, now_ns: int) -> None:
        for name in (f"{MAINTENANCE}/{name}" for name in self._backend.names(MAINTENANCE)):
            if name.startswith(_HANDED_OVER) and name.endswith(".json"):
                with suppress(FileNotFoundError, ValueError, TypeError, AttributeError):
                    sizes = json.loads(self._backend.read(name))
                    self._retire({file: int(size) for file, size in sizes.items()}, now_ns)
                self._backend.delete([name])

    def _retire(self, sizes: dict[str, int], now_ns: int) -> None:
        self._retired |= dict.fromkeys(sizes, now_ns)
        self._sizes |= sizes
        self._save()

    def sweep(self, now_ns: int, retired_ns: int = RETIRED_NS) -> tuple[int, int]:
        """Deletes the files that are due. Returns how many it deleted, and how many still wait."""
        before = self._retired, self._strays, self._seen
        with write_errors(self._store.folder):
            self._take_over(now_ns)
            found = self._backend.data_names()
            self._store.refresh()
            self._notice_replaced_log(now_ns)
            unused = found - self._store.relative_paths()
            self._retired = {name: at for name, at in self._retired.items() if name in unused}
            self._strays = {
                name: self._strays.get(name, now_ns)
                for name in unused - self._retired.keys()
                if OUR_NAME.fullmatch(name.rpartition("/")[2])
            }
            due = self._due(now_ns, retired_ns)
            self._backend.delete(due)
            for name in due:
                del self._retired[name]
            strays = [name for name, at in self._strays.items() if now_ns - at >= STRAY_NS]
            due += self._delete_strays(strays) if strays else []
            # A kill can also leave a mark's draft, whose name goes on after the mark's.
            self._backend.delete(
                name
                for name in found
                if CONDEMNED in name and name.partition(CONDEMNED)[0] not in self._strays
            )
            self._backend.remove_empty_folders(due)
        if before != (self._retired, self._strays, self._seen) or due:
            self._save()
        return len(due), len(self._retired) + len(self._strays)

    def _due(self, now_ns: int, retired_ns: int) -> list[str]:
        """Lists the retired files that have waited long enough, or that there is no space for."""
        due = []
        retired_bytes = sum(self._sizes.get(name, 0) for name in self._retired)
        excess = retired_bytes - space_of(self._store).garbage_limit
        for name, at in sorted(self._retired.items(), key=itemgetter(1)):
            if now_ns - at >= (min(retired_ns, _LEAST_RETIRED_NS) if excess > 0 else retired_ns):
                due.append(name)
                excess -= self._sizes.get(name, 0)
        return due

    def _notice_replaced_log(self, now_ns: int) -> None:
        """A log that was restored or made anew may lack files that are the data's only copy."""
        seen, self._seen = self._seen, (self._store.id, self._store.version)
        if seen is not None and (seen[0] != self._seen[0] or seen[1] > self._seen[1]):
            self._backend.write(f"{SET_ASIDE}/{TORN_PREFIX}{now_ns}-log-replaced", b"")
            self._retired = {}

    def _delete_strays(self, names: list[str]) -> list[str]:
        """Marks the files, makes an empty commit, and deletes those that are still not in the log.

        A worker looks for the marks before each try at a commit. If it looked before they were
        made, its commit either comes before ours, and we see it, or fails and is tried again.
        """
        backend = self._backend
        for name in names:
            backend.write(name + CONDEMNED, b"")
        sweeps = self._store.position(_BARRIER)
        barrier = {_BARRIER: Advance(sweeps, (sweeps or 0) + 1)}
        if not self._store.commit(Staging(backend.location), barrier, lambda: True):
            return []
        self._store.refresh()
        used = self._store.relative_paths()
        # Files from before a torn or replaced log are set aside, as they may be the only copy.
        torn = [name for name in backend.names(SET_ASIDE) if name.startswith(TORN_PREFIX)]
        torn_ns = [int(name.split("-")[1]) for name in torn]
        torn_ns.append(self._store.created_ns)  # what is older was another log's
        deleted = [name for name in names if name not in used]
        for name in deleted:
            with suppress(FileNotFoundError):
                if (status := backend.status(name)) and status.modified_ns < max(torn_ns):
                    backend.move(name, aside_name(name))
                else:
                    backend.delete([name])
        for name in names:
            del self._strays[name]
        backend.delete(name + CONDEMNED for name in names)
        return deleted

    def _save(self) -> None:
        saved: dict[str, object] = {"store": self._store.id, "version": self._store.version}
        self._sizes = {name: size for name, size in self._sizes.items() if name in self._retired}
        saved |= {"retired": self._retired, "strays": self._strays, "sizes": self._sizes}
        with write_errors(self._store.folder):
            self._backend.write(GARBAGE_RECORD, json.dumps(saved).encode())
