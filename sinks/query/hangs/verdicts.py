"""Gives each rank its role, by following the waits to the ranks that wait for nobody."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gputrail.sinks.query.hangs import endings
from gputrail.sinks.query.hangs.mismatches import find_mismatches, find_skips
from gputrail.sinks.query.hangs.ranks import Rank, Reason, Role, Verdict, ranks_text
from gputrail.sinks.query.hangs.waits import Wait, Waits

# A checkpoint, an evaluation or a compile is a hang once it has done nothing for this long. It is
# NCCL's default timeout, after which no job could go on.
MAX_PAUSE_MINUTES = 10
_PAUSES = {
    "checkpoint": (Reason.CHECKPOINT, "saving a checkpoint"),
    "evaluation": (Reason.EVALUATION, "evaluating"),
    "compile": (Reason.COMPILE, "compiling"),
}
# The stepping thread is busy above this share of a CPU.
_BUSY_SHARE = 0.5
_NO_HANG = {Reason.WORKING, Reason.RUNNING, Reason.IDLE, *(each for each, _ in _PAUSES.values())}
_WAITS_FOR_A_WORKER = "_MultiProcessingDataLoaderIter._get_data"
# The files of notebooks' kernels and of prompts, and the functions in which they run what is typed.
_PROMPT_FILE = re.compile(r"/(ipykernel|IPython|_pyrepl)/")
_RUNS_A_CELL = re.compile(r"\b(run_code|runcode|safe_execfile)$")


@dataclass(frozen=True)
class Judgement:
    verdicts: dict[Rank, Verdict]
    unrecorded: dict[int, Verdict]  # by rank
    may_hang: bool  # false for what is known to be a pause


def judge(ranks: Sequence[Rank]) -> Judgement:
    """`ranks` have different numbers, or are one process that has none."""
    by_number = {rank.number or 0: rank for rank in ranks}
    deaths = endings.find_deaths(ranks)
    dead = {rank.number or 0 for rank in deaths}
    absent = {
        n for n, r in by_number.items() if r.is_stopped or not (r.stall or r.has_ended or r.pending)
    }
    waits = Waits(by_number, absent | dead)
    odd = find_mismatches(by_number) or find_skips(by_number, waits)
    if any(rank.stall for rank in ranks):  # One rank may go on alone when the others are done.
        needed = waits.awaited()
        deaths = {
            rank: verdict
            for rank, verdict in deaths.items()
            if rank.number in needed or endings.has_failed(rank.process)
        }
    if odd:  # That explains every wait and every end.
        deaths, waits = {}, Waits(by_number, absent)
    awaited, cycles = waits.awaited(), set() if odd else waits.in_cycles()

    reader = _Reader(by_number, waits, awaited, cycles, is_explained=bool(odd))
    verdicts = {
        rank: odd.get(number) or deaths.get(rank) or reader.verdict(number)
        for number, rank in by_number.items()
    }
    members = {number for group in waits.groups.values() for number in group} | awaited
    unrecorded = {n: _not_recorded(ranks[0], n in awaited) for n in members - by_number.keys()}
    return Judgement(verdicts, unrecorded, _may_hang(verdicts, bool(awaited & unrecorded.keys())))


def _may_hang(verdicts: dict[Rank, Verdict], awaits_unrecorded: bool) -> bool:
    if any(verdict.role is Role.CULPRIT for verdict in verdicts.values()):
        return True
    reasons = {verdict.reason for verdict in verdicts.values()}
    is_suspended = reasons == {Reason.STOPPED}
    has_exited = any(rank.has_ended and not endings.has_failed(rank.process) for rank in verdicts)
    is_finishing = has_exited and reasons == {Reason.STUCK, Reason.ENDED}
    return not (is_suspended or is_finishing or reasons & _NO_HANG) and (
        awaits_unrecorded or bool(reasons - {Reason.WAITING, Reason.ENDED})
    )


def _not_recorded(other: Rank, is_awaited: bool) -> Verdict:
    evidence = "Its dump is missing." if other.process.is_import else "It was not recorded."
    if is_awaited:
        evidence += " Other ranks may be waiting for it, and what it waits for is not known."
    return Verdict(Role.UNKNOWN, Reason.NOT_RECORDED, evidence)


class _Reader:
    """Reads the verdict on each rank that neither died nor differs from its group."""

    def __init__(
        self,
        ranks: dict[int, Rank],
        waits: Waits,
        awaited: set[int],
        cycles: set[int],
        is_explained: bool,
    ) -> None:
        self._ranks, self._waits, self._cycles = ranks, waits, cycles
        self._roots = set() if is_explained else {n for n in awaited if not waits.is_blocked(n)}
        self._is_explained = is_explained
        self._is_alone = len(ranks) == 1 and not any(len(g) > 1 for g in waits.groups.values())
        self._has_timed_out = any(map(endings.is_victim, ranks.values()))
        self._absent: dict[Wait, tuple[tuple[int, ...], str]] = {}

    def verdict(self, number: int) -> Verdict:
        rank = self._ranks[number]
        role = Role.CULPRIT if number in self._roots or self._is_alone else Role.UNKNOWN
        if number in self._waits.of:
            return self._in_a_wait(number, role)
        if rank.is_stopped:
            role = Role.UNKNOWN if self._is_alone else role
            evidence = "It is stopped, as by SIGSTOP, a debugger or a frozen cgroup."
            return Verdict(role, Reason.STOPPED, evidence)
        if rank.process.is_import and rank.stall:
            evidence = "Its dump has no pending collective."
            if rank.thread and rank.thread.functions:
                evidence += " The stack is that of its last, so it is somewhere after that line."
            return Verdict(role, Reason.STUCK, evidence)
        if rank.stall:
            return self._in_its_own_code(rank, role)
        if rank.has_ended:
            evidence = f"It {endings.how_it_ended(rank.process)}, outside any collective."
            return Verdict(Role.UNKNOWN, Reason.ENDED, evidence)
        if rank.is_silent:
            evidence = "Nothing arrives from it. Its host, or the way from there, may be down."
            is_only_root = self._roots == {number}
            return Verdict(Role.CULPRIT if is_only_root else Role.UNKNOWN, Reason.SILENT, evidence)
        evidence = "It has reported no stall: it still makes steps, or its report is on the way."
        return Verdict(Role.UNKNOWN, Reason.RUNNING, evidence)

    def _in_a_wait(self, number: int, role: Role) -> Verdict:
        own = self._waits.of[number]
        collective, wait = next((each for each in own if each[1].absent), own[0])
        if wait not in self._absent:
            self._absent[wait] = tuple(sorted(wait.absent)), ranks_text(wait.absent)
        absent, names = self._absent[wait]
        if number in self._cycles:
            evidence = f"It waits for {names}, and the waits go round in a circle."
            return Verdict(Role.UNKNOWN, Reason.CYCLE, evidence, collective, absent)
        if absent:
            evidence = f"It waits for {names}."
            if collective is None:
                evidence = f"It waits in a call that was not identified, perhaps for {names}."
            return Verdict(Role.WAITING, Reason.WAITING, evidence, collective, absent)
        if self._is_explained or endings.is_victim(self._ranks[number]):
            evidence = "Its collective cannot finish."
            return Verdict(Role.WAITING, Reason.WAITING, evidence, collective)
        if wait.finished and collective and not collective.is_on_host:
            evidence = (
                "The other ranks have finished this collective and it has not, so its GPU or its "
                "link has stopped."
            )
            return Verdict(role, Reason.GPU, evidence, collective)
        evidence = (
            "Every rank has issued this collective, and it does not finish. A GPU or a link may "
            "have stopped, and whose cannot be told."
            if collective
            else _unidentified(self._ranks[number])
        )
        return Verdict(Role.UNKNOWN, Reason.ALL_ARRIVED, evidence, collective)

    def _in_its_own_code(self, rank: Rank, role: Role) -> Verdict:
        assert rank.stall
        reason, activity = _PAUSES.get(rank.phase or "", (Reason.WORKING, "doing other work"))
        if rank.is_progressing:
            return Verdict(Role.UNKNOWN, reason, f"It is {activity}, and is making progress.")
        if rank.number not in self._roots and _is_at_a_prompt(rank):
            return Verdict(Role.UNKNOWN, Reason.IDLE, "It waits for the next cell or command.")
        if reason is Reason.WORKING:
            return Verdict(role, Reason.STUCK, _stuck(rank))
        quiet_ns = (rank.stall.resumed_ns or rank.process.last_ns) - rank.stall.quiet_since_ns
        if quiet_ns >= MAX_PAUSE_MINUTES * 60e9:
            how = f"and has shown no progress for over {MAX_PAUSE_MINUTES} minutes"
        elif self._has_timed_out and role is Role.CULPRIT:
            how = "and the other ranks' collectives failed before it was done"
        else:
            return Verdict(Role.UNKNOWN, reason, f"It is {activity}.")
        return Verdict(role, Reason.STUCK, f"It is {activity}, {how}.{_gil(rank)}")


def _is_at_a_prompt(rank: Rank) -> bool:
    if rank.thread is None or any(
        _RUNS_A_CELL.search(each or "") for each in rank.thread.functions
    ):
        return False
    return any(map(_PROMPT_FILE.search, rank.thread.files))


def _unidentified(rank: Rank) -> str:
    if rank.thread and "init_process_group" in rank.thread.functions:
        return (
            "It waits for the others in init_process_group. A rank that has not got there records "
            "nothing, so which is missing cannot be told."
        )
    return "It waits in a call that was not identified, as every recorded rank does."


def _stuck(rank: Rank) -> str:
    text = "It is in its own code, and in no collective."
    if rank.thread and _WAITS_FOR_A_WORKER in rank.thread.functions:
        text = "It waits for a batch from its DataLoader's workers, and is in no collective."
    if rank.cpu_share is not None:
        text += " It keeps a CPU busy." if rank.cpu_share > _BUSY_SHARE else " It uses little CPU."
    return text + _gil(rank)


def _gil(rank: Rank) -> str:
    holder = rank.gil_holder
    if holder is None:
        return " The GIL is free." if rank.thread else ""
    if holder is rank.thread:
        return " It holds the GIL."
    frames = zip(holder.functions[-1:], holder.files[-1:], holder.lines[-1:], strict=False)
    where = "".join(f", in {function} ({file}:{line})" for function, file, line in frames)
    return f" Its thread {holder.name!r} holds the GIL{where}."
