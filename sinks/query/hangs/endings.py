"""Tells the rank that died from those that failed because of it, or that their launcher ended."""

import signal
from collections.abc import Sequence

from gputrail.sinks.query.hangs.ranks import Process, Rank, Reason, Role, Verdict

# The signals with which a user, a scheduler or a launcher asks a process to end.
_ASKED_TO_END = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Processes that end within this time were ended together.
_TOGETHER_NS = 1_000_000_000
_EXCEPTIONS_OF_SIGNALS = ("KeyboardInterrupt", "SignalException")
_EXCEPTIONS_OF_COLLECTIVES = ("RuntimeError", "DistBackendError", "DistNetworkError", "DistError")


def was_asked_to_end(process: Process) -> bool:
    codes = [code for number in _ASKED_TO_END for code in (-number, 128 + number)]
    was_signalled = process.exit_code in codes or process.exception in _EXCEPTIONS_OF_SIGNALS
    return was_signalled or process.was_terminated


def was_interrupted(process: Process) -> bool:
    return process.exception == "KeyboardInterrupt"


def was_killed(process: Process) -> bool:
    return (process.exit_code or 0) < 0 and not was_asked_to_end(process)


def has_exited(process: Process) -> bool:
    """Whether it came to its end, with no error."""
    is_clean = process.exit_code == 0 or (process.state == "stopped" and not process.exit_code)
    return is_clean and process.exception is None


def has_failed(process: Process) -> bool:
    """Whether it is known to have ended badly. One with no exit code may have used os._exit."""
    return bool(process.exit_code or process.exception)


def is_victim(rank: Rank) -> bool:
    """Whether a collective failed under it."""
    raised_there = bool(rank.pending) and rank.process.exception in _EXCEPTIONS_OF_COLLECTIVES
    return rank.has_failed_collective or raised_there


def ended_by_itself(rank: Rank) -> bool:
    """Whether it is known that neither a failed collective nor a launcher ended it."""
    process = rank.process
    is_known = process.exit_code is not None or process.state == "stopped"
    return rank.has_ended and is_known and not (is_victim(rank) or was_asked_to_end(process))


def without_outdated_reports(ranks: Sequence[Rank]) -> list[Rank]:
    """Forgets a wait that another rank has since finished, on its way to a clean exit.

    No step follows a job's last barrier, so nothing says that it resumed, and the ranks' ends
    arrive one by one. A rank that does go on waiting reports again.
    """
    exited = [rank for rank in ranks if rank.has_ended and has_exited(rank.process)]

    def is_outdated(rank: Rank) -> bool:
        if rank.has_ended or rank.stall is None or not rank.pending:
            return False
        oldest, reported_ns = rank.pending[0], rank.stall.reported_ns
        return any(
            other.number == oldest.peer if oldest.is_p2p else other.has_finished(oldest)
            for other in exited
            if other.process.last_ns >= reported_ns
        )

    return [Rank(r.process, is_silent=r.is_silent) if is_outdated(r) else r for r in ranks]


def find_deaths(ranks: Sequence[Rank]) -> dict[Rank, Verdict]:
    """The verdicts on the ranks whose end may have stopped the job."""
    ended = [
        rank
        for rank in ranks
        if rank.has_ended
        and not is_victim(rank)
        and (rank.stall is None or has_exited(rank.process))
    ]
    if any(rank.stall for rank in ranks):  # The others were left for long enough to report.
        stalled = [rank for rank in ranks if rank.stall]
        return {
            rank: _verdict(rank, Role.CULPRIT) for rank in ended if _was_outlived(rank, stalled)
        }

    # A rank whose peer has gone may abort or raise in any call, but nothing makes it a SIGKILL.
    for is_cause in (
        lambda rank: was_killed(rank.process) and rank.process.exit_code != -signal.SIGABRT,
        lambda rank: ended_by_itself(rank) and not rank.pending,
    ):
        if found := [rank for rank in ended if is_cause(rank)]:
            return {rank: _verdict(rank, Role.CULPRIT) for rank in found}
    suspects = [rank for rank in ended if not was_asked_to_end(rank.process)]
    outside = [rank for rank in suspects if not rank.pending]
    if len(outside) == 1 and all(_ended_first(outside[0], rank) for rank in suspects):
        suspects = outside
    role = Role.CULPRIT if len(suspects) == 1 else Role.UNKNOWN
    return {rank: _verdict(rank, role) for rank in suspects}


def _was_outlived(rank: Rank, stalled: Sequence[Rank]) -> bool:
    """False for a rank that was ended with the rest of a hung job, just before it could report."""
    if ended_by_itself(rank) or not all(other.has_ended for other in stalled):
        return True
    beside = [other.process.last_ns for other in stalled if other.process.host == rank.process.host]
    return max(beside) - rank.process.last_ns > _TOGETHER_NS if beside else not rank.pending


def _ended_first(rank: Rank, other: Rank) -> bool:
    one, two = rank.process, other.process
    return one.host == two.host and one.last_ns <= two.last_ns


def _verdict(rank: Rank, role: Role) -> Verdict:
    collective = rank.pending[0] if rank.pending else None
    if has_exited(rank.process):
        evidence = "It came to its end while other ranks still needed it."
        return Verdict(role, Reason.EXITED, evidence, collective)
    evidence = f"It {how_it_ended(rank.process)}."
    if role is Role.UNKNOWN:
        evidence += (
            " Other ranks ended too, and which was first cannot be told. The launcher's log has "
            "their exit codes, which `gputrail run -- torchrun` records too."
        )
    return Verdict(role, Reason.DEAD, evidence, collective)


def how_it_ended(process: Process) -> str:
    if process.exception:
        return f"raised {process.exception}"
    if process.exit_code is None:
        return "was ended by a signal, or by os._exit()"
    if process.exit_code >= 0:
        return f"exited with code {process.exit_code}"
    names = {-number: number.name for number in signal.Signals}
    return f"was ended by {names.get(process.exit_code, f'signal {-process.exit_code}')}"
