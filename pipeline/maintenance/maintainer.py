"""One round of maintenance: delete, replay, expire, compact, add up. Each step is one commit."""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from math import inf

import pyarrow as pa
import pyarrow.compute as pc

from gputrail.pipeline.maintenance import expiry, plan, room
from gputrail.pipeline.maintenance.ages import Ages
from gputrail.pipeline.maintenance.garbage import RETIRED_NS, GarbageCollector, maintenance_lock
from gputrail.pipeline.maintenance.merge_process import rewritten_apart
from gputrail.pipeline.maintenance.plan import Limits, Rewrite
from gputrail.pipeline.maintenance.purge import Purge
from gputrail.pipeline.maintenance.replay import readable, replay
from gputrail.pipeline.maintenance.rewrite import rewritten
from gputrail.pipeline.maintenance.timers import Timers
from gputrail.pipeline.stages import deletions
from gputrail.schemas.config.retention import DAY_NS, HOUR_NS, Retention
from gputrail.schemas.errors import DamagedFile
from gputrail.schemas.store.tables import RAW, WINDOWED, RowKind
from gputrail.sinks.storage.damage import set_aside
from gputrail.sinks.storage.data_files import DataFile, Layout, file_id
from gputrail.sinks.storage.delta import DeltaStore
from gputrail.sinks.storage.space import Space, has_fine_windows
from gputrail.sinks.storage.staging import Staging

log = logging.getLogger(__name__)

_SWEEP_NS = 60 * 10**9

_AT_CAP = "the store is at its size cap, so its oldest {} go; see --store-bytes"
_DISK_IS_SHORT = "the store's disk is short of room, so its oldest raw spans go. Totals stay."
_COARSENED = "the store is short of room, so its oldest totals now go by the hour. They stay exact."


@dataclass(frozen=True)
class Effort:
    limits: Limits = Limits()  # noqa: RUF009
    seconds: float = 60  # no step begins after this long
    is_brief: bool = False  # leave what is over the limits by itself
    is_asked_for: bool = False  # wait for the turn, age an archive, and merge what can be
    trusts_clock: bool = False  # count all the time that it shows, even after a jump
    apart_over: Limits | None = None  # a larger merge gets a process of its own
    is_frugal: bool = False  # merge in less memory, as beside a job
    only_compacts: bool = False  # do nothing that would change the answer to a query


_SMALL = Limits(500_000, 16 << 20, 100)

STEADY = Effort(apart_over=_SMALL)
BRIEF = Effort(_SMALL, 0.3, is_brief=True)
COMPACTING = replace(BRIEF, only_compacts=True)
THOROUGH = Effort(seconds=float("inf"), is_asked_for=True, trusts_clock=True)


@dataclass
class Done:
    merged: int = 0  # files
    expired: int = 0
    spared: int = 0  # too old only by a clock that may be wrong
    over_cap: int = 0  # files of raw data or of rejected messages
    for_disk: int = 0
    coarsened: int = 0
    totals_over_cap: int = 0
    set_aside: int = 0
    deleted: int = 0
    waiting: int = 0  # to be deleted
    replayed: int = 0  # batches


class _Stopped(Exception):
    pass


class Maintainer:
    """Give it a DeltaStore of its own."""

    def __init__(
        self, store: DeltaStore, effort: Effort, stopping: threading.Event | None = None
    ) -> None:
        self._store = store
        self._effort = effort
        self._stopping = stopping or threading.Event()
        self._missing: set[str] = set()
        self._replayed: set[DataFile] = set()  # files of rejects with nothing left to replay
        self._checked: set[DataFile] | None = None
        self._purge: Purge | None = None
        self._own_timers = Timers()
        self._retention = Retention()
        self._done = Done()

    def run_round(self, retired_ns: int = RETIRED_NS) -> Done:
        """Does nothing while another process is at it."""
        self._done = done = Done()
        deadline = time.monotonic() + self._effort.seconds
        wait_until = self._stopping if self._effort.is_asked_for else None
        with maintenance_lock(self._store.folder, wait_until) as is_ours:
            if not is_ours:
                return done
            self._unused, self._ages = GarbageCollector(self._store), Ages(self._store.folder)
            # A user who asks for maintenance gets all of it, however lately another did it.
            self._timers = Timers(None if self._effort.is_asked_for else self._store.backend)
            self._known_ns: int | None = None
            if self._own_timers.is_due("missing", HOUR_NS):
                self._missing.clear()
            while not self._stopping.is_set():
                if self._own_timers.is_due("sweep", _SWEEP_NS):  # the rest may need the space
                    self._sweep(retired_ns)
                try:
                    self._store.refresh()
                    if (step := next(self._steps(), None)) is None:
                        break
                    step()
                except DamagedFile as damage:
                    if self._effort.only_compacts:
                        raise
                    self._go_without(damage)
                except _Stopped:
                    break
                if time.monotonic() > deadline:
                    break
            if self._effort.is_asked_for:
                self._sweep(retired_ns)
        return done

    def _sweep(self, retired_ns: int) -> None:
        deleted, self._done.waiting = self._unused.sweep(time.time_ns(), retired_ns)
        self._done.deleted += deleted

    def _warn(self, topic: str, every_ns: int, text: str) -> None:
        """`maintain` has its own report."""
        if not self._effort.is_asked_for and self._timers.is_due(topic, every_ns):
            log.warning("%s", text)

    def _steps(self) -> Iterator[Callable[[], object]]:
        """What is due, the most pressing first."""
        every = [file for file in self._store.data_files() if file.kind in set(RowKind)]
        self._retention = retention = self._store.retention()
        now_ns = time.time_ns()
        self._done.spared = len(plan.too_old(every, retention, now_ns))
        every = self._ages.dated(every, retention, now_ns, trust_clock=self._effort.trusts_clock)
        self._done.spared -= len(plan.too_old(every, retention, now_ns))
        files = [file for file in every if str(file.path) not in self._missing]
        space = self._space(files, now_ns)
        limits = (
            self._effort.limits
        )  # files stay small enough that the cap takes a little at a time
        limits = replace(limits, size_bytes=int(min(limits.size_bytes, space.limit / 10)))
        if not self._effort.is_asked_for:  # a store that gets nothing new, as an archive, stays
            now_ns = min(now_ns, max((file.aged_from_ns for file in files), default=0))

        if spare := plan.of_no_rollups(every):
            yield partial(self._replace, spare, [])
        if not self._effort.only_compacts:
            yield from self._retention_steps(every, files, space, now_ns, limits)
        if self._store.has_unknown_columns():
            if self._timers.is_due("newer", DAY_NS):
                log.warning("a newer gputrail writes to this store, so this one compacts nothing")
            return

        if self._effort.is_brief:
            files = [file for file in files if limits.share(file) <= 1]
        jobs = plan.rewrites(
            files,
            retention,
            now_ns,
            limits,
            self._effort.is_asked_for,
            coarsen=not self._effort.only_compacts,
        )
        if job := max(jobs, key=lambda job: len(job.files), default=None):
            yield partial(self._rewrite, job)
        for file in plan.to_add_up(files):
            yield partial(self._add_up, file)

    def _space(self, files: list[DataFile], now_ns: int) -> Space:
        """A store that gets nothing new, as an archive, makes room on its disk only if asked."""
        space = self._unused.space(files)
        is_growing = any(file.arrived_ns > now_ns - DAY_NS for file in files)
        return space if is_growing or self._effort.is_asked_for else replace(space, disk_limit=inf)

    def _retention_steps(
        self,
        every: list[DataFile],
        files: list[DataFile],
        space: Space,
        now_ns: int,
        merge_limits: Limits,
    ) -> Iterator[Callable[[], object]]:
        """The steps that change what queries find. `files` is `every` less the missing ones."""
        retention, limits = self._retention, self._effort.limits
        if old := plan.too_old(files, retention, now_ns):
            yield partial(self._expire, limits.first(old), "age")
        if alert := space.alert():
            self._warn("totals near cap", HOUR_NS, alert)
        yield from self._room_steps(files, space, now_ns, merge_limits)
        if not self._effort.is_brief:
            self._check(files)
        if self._store.has_unknown_columns():
            return
        if (records := deletions.unfinished(files)) and self._may_purge():
            yield partial(self._go_on_deleting, records[0])
        self._replayed &= set(files)
        for file in files:
            if file.kind == RowKind.REJECTS and file not in self._replayed:
                if readable(self._store.read(str(file.path), ["reason", "detail"])).true_count:
                    yield partial(self._replay, file)
                self._replayed.add(file)
        ledger = expiry.old_ledger(every, retention.rollups_ns, now_ns)
        is_due = ledger and not self._missing and self._timers.is_due("ledger", HOUR_NS)
        if is_due and self._fits(ledger) and (gone := expiry.forgotten(ledger, every, now_ns)):
            yield partial(self._forget, gone, ledger, files)

    def _room_steps(
        self, files: list[DataFile], space: Space, now_ns: int, limits: Limits
    ) -> Iterator[Callable[[], object]]:
        """What arrives during a round waits for the next, or a busy store would do nothing else."""
        self._known_ns = self._known_ns or max((file.arrived_ns for file in files), default=0)
        known = [file for file in files if file.arrived_ns <= self._known_ns]
        step = room.make_room(known, space, self._retention, now_ns, limits)
        if isinstance(step, room.Drop):
            yield partial(self._expire, self._effort.limits.first(step.files), step.reason)
        elif step and self._fits(step.files) and not self._store.has_unknown_columns():
            yield partial(self._shrink, step)

    def _may_purge(self) -> bool:
        """A deletion reads from every file, and writes all the totals that it touches at once."""
        return not self._effort.is_brief and not self._missing

    def _go_on_deleting(self, record: DataFile) -> None:
        if self._purge is None or self._purge.record != record:
            self._purge = Purge(self._store, record, self._give_up_if_stopping)
        self._purge.step(self._unused, self._effort.limits)

    def _fits(self, files: list[DataFile]) -> bool:
        return not self._effort.is_brief or self._effort.limits.hold(files)

    def _check(self, files: list[DataFile]) -> None:
        """One file that is cut short would stop every query of its kind."""
        if self._timers.is_due("check", HOUR_NS):
            self._checked = set()
        elif self._checked is None:  # opening every file would take a short-lived process too long
            checked_ns = self._timers.last_ns("check")
            self._checked = {file for file in files if file.arrived_ns < checked_ns}
        self._checked &= set(files)
        for file in files:
            if file not in self._checked:
                self._give_up_if_stopping()
                file.check(every_page=file.kind == RowKind.NODE_TOTALS)  # nothing else would
                self._checked.add(file)

    def _go_without(self, damage: DamagedFile) -> None:
        totals = (file for file in self._store.data_files() if file.kind == RowKind.NODE_TOTALS)
        is_needed = damage.is_missing and all(str(file.path) != damage.path for file in totals)
        if is_needed and damage.path not in self._missing:
            log.warning("%s", damage)  # it may come back, as while the store is being copied
            self._missing.add(damage.path)
        elif is_needed:
            raise damage
        elif file := set_aside(self._store, damage):
            self._unused.retire([file], time.time_ns())
            self._done.set_aside += 1

    def _give_up_if_stopping(self) -> None:
        if self._stopping.is_set():
            raise _Stopped

    def _replace(
        self,
        files: list[DataFile],
        rows: Iterable[tuple[RowKind, pa.Table]],
        layout: Layout = Layout.SORTED,
        arrived_ns: int | None = None,
    ) -> int:
        """Returns how many files went: none, if the work was overtaken."""
        arrived_ns = arrived_ns or max(file.arrived_ns for file in files)
        totals = plan.node_totals(self._store.data_files())
        going = [*files, *(totals[file] for file in files if file in totals)]
        with Staging(self._store.folder, arrived_ns, layout) as staging:
            for kind, part in rows:
                staging.write(kind, part)
            if not self._store.commit(
                staging, {}, lambda: self._store.retention() == self._retention, going
            ):
                return 0
        self._unused.retire(going, time.time_ns())
        return len(files)

    def _rewritten(self, job: Rewrite) -> closing[Generator[pa.Table, None, None]]:
        small = self._effort.apart_over
        if small and not small.hold(job.files):
            return closing(rewritten_apart(job, self._give_up_if_stopping))
        return closing(rewritten(job, self._give_up_if_stopping, is_frugal=self._effort.is_frugal))

    def _rewrite(self, job: Rewrite) -> None:
        with self._rewritten(job) as parts:
            rows = ((job.kind, part) for part in parts)
            self._done.merged += self._replace(job.files, rows, job.layout)

    def _shrink(self, job: Rewrite) -> None:
        before = self._done.merged
        self._rewrite(job)
        if self._done.merged > before and any(map(has_fine_windows, job.files)):
            self._done.coarsened += len(job.files)
            self._warn("coarsened", DAY_NS, _COARSENED)

    def _add_up(self, rollups: DataFile) -> None:
        job, of = Rewrite(RowKind.NODE_TOTALS, [rollups], Layout.SORTED), file_id(rollups.relative)
        with (
            self._rewritten(job) as parts,
            Staging(self._store.folder, rollups.arrived_ns, job.layout, of) as staging,
        ):
            for part in parts:
                staging.write(job.kind, part)
            self._store.commit(staging, {}, lambda: True)

    def _expire(self, files: list[DataFile], reason: str) -> None:
        count = self._replace(files, [(RowKind.REMOVED, expiry.removed_rows(files, reason))])
        if reason == "age":
            self._done.expired += count
        elif count and reason == "disk":
            self._done.for_disk += count
            self._warn("disk", DAY_NS, _DISK_IS_SHORT)
        elif count and files[0].kind in WINDOWED:
            self._done.totals_over_cap += count
            self._warn("totals went", HOUR_NS, _AT_CAP.format("totals"))
        elif count:
            self._done.over_cap += count
            going = "raw spans" if files[0].kind in RAW else "rejected messages"
            self._warn(going, DAY_NS, _AT_CAP.format(going))

    def _replay(self, file: DataFile) -> None:
        self._done.replayed += replay(self._store, file)
        left = (rows.filter(pc.invert(readable(rows))) for rows in file.row_groups())
        self._replace([file], ((RowKind.REJECTS, rows) for rows in left))

    def _forget(self, processes: list[str], ledger: list[DataFile], files: list[DataFile]) -> None:
        removed = [file for file in files if file.kind == RowKind.REMOVED]
        process = pc.field("process")
        stays = ~process.isin(pa.array(processes))

        def kept() -> Iterator[tuple[RowKind, pa.Table]]:
            for rows in rewritten(
                Rewrite(RowKind.BATCHES, ledger, Layout.SORTED), self._give_up_if_stopping
            ):
                yield RowKind.BATCHES, rows.filter(stays & process.is_valid())
            for file in removed:
                yield from ((RowKind.REMOVED, rows.filter(stays)) for rows in file.row_groups())

        arrived_ns = ledger[-1].arrived_ns
        self._done.expired += self._replace(ledger + removed, kept(), arrived_ns=arrived_ns)
