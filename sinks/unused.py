"""Files that the log does not name: marked now, and deleted when nobody can be using them."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gputrail.schemas.retention import DAY_NS, HOUR_NS
from gputrail.sinks.data_files import OUR_NAME, DataFile
from gputrail.sinks.delta import Advance, DeltaStore
from gputrail.sinks.delta_log import SET_ASIDE, TORN_PREFIX
from gputrail.sinks.modes import adopt, make_folder
from gputrail.sinks.staging import CONDEMNED, Staging, sync, write_errors

# A query may be reading a file that a commit has removed. One that no commit is known to have had,
# a stray, may be part of a commit that is still to come.
RETIRED_NS = HOUR_NS
STRAY_NS = DAY_NS

OWN = "_maintenance"
_BARRIER = "gputrail/sweeps"


@contextmanager
def turn(store: Path, *, wait: bool) -> Iterator[bool]:
    """Whether this process may maintain the store now. Two would only repeat each other's work."""
    with write_errors(store):
        lock = make_folder(store, store / OWN) / "lock"
        file = lock.open("ab")
    with file:
        adopt(store, lock)
        with write_errors(store):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                is_ours = True
            except BlockingIOError:
                is_ours = False
        yield is_ours


def keep_aside(file: DataFile) -> Path | None:
    """Give it a second name, which outlasts the first. None if it is missing."""
    with write_errors(file.store):
        aside = _aside(file.store, file.relative)
        try:
            os.link(file.path, aside)
        except FileExistsError:
            pass
        except FileNotFoundError:
            return None
        sync(aside.parent)
        sync(file.store)
    return aside


def _aside(store: Path, relative: str) -> Path:
    kind = relative.partition("/")[0].removeprefix("row_kind=")
    return make_folder(store, store / SET_ASIDE) / f"{kind}-{Path(relative).name}"


class Unused:
    """For the process whose turn it is. Losing the marks only puts deletion off."""

    def __init__(self, store: DeltaStore) -> None:
        self._store = store
        self._file = store.folder / OWN / "unused.json"
        try:
            saved = json.loads(self._file.read_bytes())
            self._retired, self._strays = (
                {name: int(at) for name, at in saved[part].items()}
                for part in ("retired", "strays")
            )
            self._seen: tuple[str, int] | None = str(saved["store"]), int(saved["version"])
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            self._retired, self._strays, self._seen = {}, {}, None

    def retire(self, files: Iterable[DataFile], now_ns: int) -> None:
        self._retired |= {file.relative: now_ns for file in files}
        self._save()

    def sweep(self, now_ns: int, retired_ns: int = RETIRED_NS) -> tuple[int, int]:
        """Returns how many files were deleted, and how many wait."""
        folder, before = self._store.folder, (self._retired, self._strays, self._seen)
        with write_errors(folder):
            found = {
                f"{day.parent.name}/{day.name}/{name}"
                for day in folder.glob("row_kind=*/day=*/")
                for name in os.listdir(day)
            }
            self._store.refresh()
            self._notice_another_log(now_ns)
            unused = found - self._store.relative_paths()
            self._retired = {name: at for name, at in self._retired.items() if name in unused}
            self._strays = {
                name: self._strays.get(name, now_ns)
                for name in unused - self._retired.keys()
                if OUR_NAME.fullmatch(name.rpartition("/")[2])
            }
            due = [name for name, at in self._retired.items() if now_ns - at >= retired_ns]
            for name in due:
                (folder / name).unlink(missing_ok=True)
                del self._retired[name]
            strays = [name for name, at in self._strays.items() if now_ns - at >= STRAY_NS]
            due += self._delete_strays(strays) if strays else []
            for name in found:
                if name.endswith(CONDEMNED) and name.removesuffix(CONDEMNED) not in self._strays:
                    (folder / name).unlink(missing_ok=True)
            for day in {(folder / name).parent for name in due}:
                with suppress(OSError):  # unless it is empty, and no worker still writes there
                    if day.name < max(os.listdir(day.parent)):
                        day.rmdir()
        if before != (self._retired, self._strays, self._seen) or due:
            self._save()
        return len(due), len(self._retired) + len(self._strays)

    def _notice_another_log(self, now_ns: int) -> None:
        """One that was restored or made anew does not know files that may be all that is left."""
        seen, self._seen = self._seen, (self._store.id, self._store.version)
        if seen is not None and (seen[0] != self._seen[0] or seen[1] > self._seen[1]):
            aside = make_folder(self._store.folder, self._store.folder / SET_ASIDE)
            (aside / f"{TORN_PREFIX}{now_ns}-log-replaced").touch(0o600)
            self._retired = {}

    def _delete_strays(self, names: list[str]) -> list[str]:
        """A worker looks for these marks before each try at a commit. If it looked before they were
        made, its commit either comes before ours, and we see it, or fails and is tried again."""
        folder = self._store.folder
        for name in names:
            (folder / (name + CONDEMNED)).touch(0o600)
        sweeps = self._store.position(_BARRIER)
        barrier = {_BARRIER: Advance(sweeps, (sweeps or 0) + 1)}
        if not self._store.commit(Staging(folder), barrier, lambda: True):
            return []
        self._store.refresh()
        used = self._store.relative_paths()
        # What the log has lost is nearly always ingested again. But it may not be.
        torn = (folder / SET_ASIDE).glob(f"{TORN_PREFIX}*")
        torn_ns = [int(path.name.split("-")[1]) for path in torn]
        torn_ns.append(self._store.created_ns)  # what is older was another log's
        deleted = [name for name in names if name not in used]
        for name in deleted:
            with suppress(FileNotFoundError):
                if any((folder / name).stat().st_mtime_ns < at for at in torn_ns):
                    (folder / name).rename(_aside(folder, name))
                else:
                    (folder / name).unlink()
        for name in names:
            del self._strays[name]
            (folder / (name + CONDEMNED)).unlink(missing_ok=True)
        return deleted

    def _save(self) -> None:
        saved = {"store": self._store.id, "version": self._store.version}
        draft = self._file.with_suffix(".draft")
        with write_errors(self._store.folder):
            draft.write_text(json.dumps(saved | {"retired": self._retired, "strays": self._strays}))
            adopt(self._store.folder, draft)
            draft.replace(self._file)
