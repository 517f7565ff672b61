"""One round of maintenance: delete, replay, expire, compact, add up. Each step is one commit."""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from gputrail.pipeline.maintenance import expiry, plan
from gputrail.pipeline.maintenance.ages import Ages
from gputrail.pipeline.maintenance.damage import set_aside
from gputrail.pipeline.maintenance.merge_process import rewritten_apart
from gputrail.pipeline.maintenance.plan import Limits, Rewrite
from gputrail.pipeline.maintenance.replay import readable, replay
from gputrail.pipeline.maintenance.rewrite import rewritten
from gputrail.schemas.errors import DamagedFile
from gputrail.schemas.retention import HOUR_NS, Retention
from gputrail.schemas.tables import RowKind
from gputrail.sinks.data_files import DataFile, Layout, file_id
from gputrail.sinks.delta import DeltaStore
from gputrail.sinks.staging import Staging
from gputrail.sinks.unused import RETIRED_NS, Unused, turn

log = logging.getLogger(__name__)

_SWEEP_NS = 60 * 10**9


@dataclass(frozen=True)
class Effort:
    limits: Limits = Limits()  # noqa: RUF009
    seconds: float = 60  # no step begins after this long
    is_brief: bool = False  # leave what is over the limits by itself
    is_asked_for: bool = False  # wait for the turn, age an archive, and merge what can be
    trusts_clock: bool = False  # count all the time that it shows, even after a jump
    apart_over: Limits | None = None  # a larger merge gets a process of its own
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
    over_cap: int = 0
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
        self._checked: set[DataFile] = set()
        self._last_ns: dict[str, int] = {}
        self._retention = Retention()
        self._done = Done()

    def run_round(self, retired_ns: int = RETIRED_NS) -> Done:
        """Does nothing while another process is at it."""
        self._done = done = Done()
        deadline = time.monotonic() + self._effort.seconds
        wait_until = self._stopping if self._effort.is_asked_for else None
        with turn(self._store.folder, wait_until) as is_ours:
            if not is_ours:
                return done
            self._unused, self._ages = Unused(self._store), Ages(self._store.folder)
            if self._is_time("missing", HOUR_NS):
                self._missing.clear()
            if self._is_time("sweep", _SWEEP_NS):  # first, as the rest may need the space
                done.deleted, done.waiting = self._unused.sweep(time.time_ns(), retired_ns)
            while not self._stopping.is_set():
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
                deleted, done.waiting = self._unused.sweep(time.time_ns(), retired_ns)
                done.deleted += deleted
        return done

    def _is_time(self, task: str, every_ns: int) -> bool:
        now_ns = time.time_ns()
        if abs(now_ns - self._last_ns.get(task, 0)) < every_ns:
            return False
        self._last_ns[task] = now_ns
        return True

    def _steps(self) -> Iterator[Callable[[], object]]:
        """What is due, the most pressing first."""
        every = [file for file in self._store.data_files() if file.kind in set(RowKind)]
        self._retention = retention = self._store.retention()
        limits, now_ns = self._effort.limits, time.time_ns()
        self._done.spared = len(plan.too_old(every, retention, now_ns))
        every = self._ages.dated(every, retention, now_ns, trust_clock=self._effort.trusts_clock)
        self._done.spared -= len(plan.too_old(every, retention, now_ns))
        files = [file for file in every if str(file.path) not in self._missing]
        if not self._effort.is_asked_for:  # a store that gets nothing new, as an archive, stays
            now_ns = min(now_ns, max((file.aged_from_ns for file in files), default=0))

        if spare := plan.of_no_rollups(every):
            yield partial(self._replace, spare, [])
        if not self._effort.only_compacts:
            yield from self._retention_steps(every, files, now_ns)
        if self._store.has_unknown_columns():
            if self._is_time("warning", 24 * HOUR_NS):
                log.warning("a newer gputrail writes to this store, so this one compacts nothing")
            return

        if retention.max_bytes is not None:  # so that the cap takes a little at a time
            limits = replace(limits, size_bytes=min(limits.size_bytes, retention.max_bytes // 10))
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

    def _retention_steps(
        self, every: list[DataFile], files: list[DataFile], now_ns: int
    ) -> Iterator[Callable[[], object]]:
        """The steps that change what queries find. `files` is `every` less the missing ones."""
        retention, limits = self._retention, self._effort.limits
        if old := plan.too_old(files, retention, now_ns):
            yield partial(self._expire, limits.first(old), "age")
        if over := plan.too_many(files, retention):
            yield partial(self._expire, limits.first(over), "size")
        if not self._effort.is_brief:
            self._check(files)
        if self._store.has_unknown_columns():
            return
        self._replayed &= set(files)
        for file in files:
            if file.kind == RowKind.REJECTS and file not in self._replayed:
                if readable(self._store.read(str(file.path), ["reason", "detail"])).true_count:
                    yield partial(self._replay, file)
                self._replayed.add(file)
        ledger = expiry.old_ledger(every, retention.rollups_ns, now_ns)
        is_due = ledger and not self._missing and self._is_time("ledger", HOUR_NS)
        if is_due and self._fits(ledger) and (gone := expiry.forgotten(ledger, every, now_ns)):
            yield partial(self._forget, gone, ledger, files)

    def _fits(self, files: list[DataFile]) -> bool:
        return not self._effort.is_brief or self._effort.limits.hold(files)

    def _check(self, files: list[DataFile]) -> None:
        """One file that is cut short would stop every query of its kind."""
        self._checked &= set() if self._is_time("check", HOUR_NS) else set(files)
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
            self._store.upgrade()
            if not self._store.commit(
                staging, {}, lambda: self._store.retention() == self._retention, going
            ):
                return 0
        self._unused.retire(going, time.time_ns())
        return len(files)

    def _rewritten(self, job: Rewrite) -> closing[Generator[pa.Table, None, None]]:
        small = self._effort.apart_over
        merge = rewritten_apart if small and not small.hold(job.files) else rewritten
        return closing(merge(job, self._give_up_if_stopping))

    def _rewrite(self, job: Rewrite) -> None:
        with self._rewritten(job) as parts:
            rows = ((job.kind, part) for part in parts)
            self._done.merged += self._replace(job.files, rows, job.layout)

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
            return
        self._done.over_cap += count
        if count and not self._effort.is_asked_for and self._is_time("cap", 24 * HOUR_NS):
            log.warning("the store is at its size cap, so its oldest data goes; see --store-bytes")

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
