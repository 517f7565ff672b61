"""What is known of each process of a job that has stopped, and the verdict on it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import groupby

_MAX_RANK_RANGES = 8


class Role(StrEnum):
    CULPRIT = "culprit"
    WAITING = "waiting"
    UNKNOWN = "unknown"


class Reason(StrEnum):
    """docs/hangs.md describes each."""

    STUCK = "stuck"
    STOPPED = "stopped"
    DEAD = "dead"
    EXITED = "exited"
    SKIPPED = "skipped_collective"
    DIFFERENT_COLLECTIVE = "different_collective"
    DIFFERENT_SIZE = "different_size"
    GPU = "gpu_stuck"
    SILENT = "silent"
    NOT_RECORDED = "not_recorded"
    CYCLE = "cycle"
    ALL_ARRIVED = "all_arrived"
    WAITING = "waiting"
    ENDED = "ended"
    RUNNING = "running"
    WORKING = "working"
    IDLE = "idle"
    CHECKPOINT = "checkpoint"
    EVALUATION = "evaluation"
    COMPILE = "compile"


@dataclass(frozen=True)
class Collective:
    group: str
    sequence: int | None
    operation: str
    peer: int | None = None  # the other rank of a send or a receive
    size: str | None = None  # in words, if the operation needs it to be the same on all ranks
    created_ns: int = 0
    is_pending: bool = False  # also if it failed
    is_on_host: bool = False  # as gloo's are
    is_span: bool = False  # Spans and Flight Recorder word operations and sizes differently.

    @property
    def is_p2p(self) -> bool:
        return self.operation.startswith(("send", "recv")) or self.peer is not None

    def is_same_as(self, other: "Collective") -> bool:
        """Whether the two are one collective of a group, as two ranks issued it."""
        return (self.group, self.sequence) == (other.group, other.sequence) and not self.is_p2p

    def __str__(self) -> str:
        if self.peer is not None:
            direction = "to" if self.operation.startswith("send") else "from"
            return f"{self.operation} {direction} rank {self.peer} in group {self.group}"
        number = "" if self.is_p2p or self.sequence is None else f" #{self.sequence}"
        return f"{self.operation}{number} in group {self.group}"


@dataclass(frozen=True)
class Thread:
    name: str
    functions: list[str]
    files: list[str]
    lines: list[int]


@dataclass(frozen=True)
class Stall:
    """A time in which a process's steps had stopped. Times are by its own host's clock."""

    start_ns: int
    first_reported_ns: int
    reported_ns: int  # of its latest report, other than that it has resumed
    quiet_since_ns: int  # since when it has done no other work either
    resumed_ns: int | None
    step: int | None


@dataclass(frozen=True)
class Process:
    """A process as the ledger has it."""

    id: str
    run: str
    rank: int | None
    host: str | None = None
    first_ns: int = 0
    last_ns: int = 0
    last_arrived_ns: int = 0
    state: str | None = None  # `ended` of the view `processes`, before exit codes are looked at
    exit_code: int | None = None  # or minus its signal, if its parent told
    exception: str | None = None
    has_steps: bool = True
    has_collectives: bool = False
    is_launcher: bool = False  # the record that `gputrail run` keeps of its job
    was_terminated: bool = False  # such a record's, if `run` got SIGTERM or the like

    @property
    def is_rank(self) -> bool:
        """False for a launcher or a data loader's worker, which may have a rank's number too."""
        return (self.has_steps or self.has_collectives) and not self.is_launcher

    @property
    def is_import(self) -> bool:
        return self.state == "imported"

    @property
    def has_ended(self) -> bool:
        return self.state is not None and not self.is_import


@dataclass(eq=False)
class Rank:
    """A process in one episode: what its report says, or else what its last spans do."""

    process: Process
    stall: Stall | None = None
    has_ended: bool = False
    is_silent: bool = False
    is_stopped: bool = False
    is_progressing: bool = False
    step: int | None = None
    phase: str | None = None
    cpu_share: float | None = None
    thread: Thread | None = None  # the one that makes the steps
    gil_holder: Thread | None = None
    package_folders: list[str] = field(default_factory=list)
    has_open_wait: bool = False  # whether it is in a range named `rank_wait`
    groups: dict[str, tuple[int, ...]] = field(default_factory=dict)
    last_sequences: dict[str, int] = field(default_factory=dict)
    collectives: list[Collective] | None = None  # the oldest first; None if they are not known
    pending: list[Collective] = field(default_factory=list)  # those of them that never finished
    has_failed_collective: bool = False
    ended_in_a_collective: bool = False  # which failed or never finished

    @property
    def number(self) -> int | None:
        return self.process.rank

    def has_issued(self, collective: Collective) -> bool | None:
        """Whether it has got as far as that sequence number in that group. None is unknown."""
        last = self.last_sequences.get(collective.group)
        if last is None or collective.sequence is None:
            return None
        return last >= collective.sequence

    def has_finished(self, collective: Collective) -> bool:
        is_pending = any(each.is_same_as(collective) for each in self.pending)
        return bool(self.has_issued(collective)) and not is_pending


@dataclass(frozen=True)
class Verdict:
    role: Role
    reason: Reason
    evidence: str  # whole sentences, the same for ranks that are in the same state
    collective: Collective | None = None
    waits_for: tuple[int, ...] = ()


def ranks_text(numbers: Iterable[int]) -> str:
    """As in `rank 3` and `ranks 0-2, 5`."""
    ordered = sorted(set(numbers))
    ranges: list[str] = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        ranges += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    listed = ", ".join(ranges[:_MAX_RANK_RANGES])
    if len(ranges) > _MAX_RANK_RANGES:
        listed += f", ... ({len(ordered):,} in all)"
    return f"rank {listed}" if len(ordered) == 1 else f"ranks {listed}"
