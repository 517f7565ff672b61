"""Chooses the processes that are judged together: one attempt of a job, at one of its stalls."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gputrail.sinks.query.hangs import endings
from gputrail.sinks.query.hangs.ranks import Process, Rank, Stall

# A rank is silent if the others have been heard for this much longer. Heartbeats take 5 s.
_SILENT_NS = 20_000_000_000
# A launcher that lives on after all its ranks have failed may be restarting them, for this long.
_RESTART_NS = 60_000_000_000

Stalls = Mapping[str, Sequence[Stall]]


@dataclass(frozen=True)
class Episode:
    ranks: list[Rank]
    is_over: bool  # steps resumed, or the ranks were started again
    has_succeeded: bool = False  # its launcher exited with 0
    was_asked_to_end: bool = False  # by Ctrl-C or a scheduler
    may_restart: bool = False
    longest_pause_ns: int = 0  # of those between steps, after which it went on


def latest_episodes(run: Sequence[Process], stalls: Stalls, now_ns: int) -> Iterator[Episode]:
    """The stalls that are open now, or were when the job ended, and the deaths that ended it."""
    attempts, loners = _attempts(run)
    launchers = [process for process in run if process.is_launcher]
    has_succeeded = bool(launchers) and all(each.exit_code == 0 for each in launchers)
    was_asked = any(endings.was_asked_to_end(each) for each in run if not each.is_rank)
    for attempt in [*attempts[:1], *([each] for each in loners)]:
        ranks = _at_the_end(attempt, stalls)
        is_recent = now_ns - max(each.last_arrived_ns for each in attempt) < _RESTART_NS
        may_restart = is_recent and any(each.state is None for each in launchers)
        if any(rank.stall for rank in ranks) or (_has_failed(ranks) and not may_restart):
            pause_ns = _longest_pause_ns(attempt, stalls)
            yield Episode(ranks, False, has_succeeded, was_asked, may_restart, pause_ns)


def past_episodes(run: Sequence[Process], stalls: Stalls) -> Iterator[Episode]:
    """The stalls after which steps resumed, and how each attempt before the last one ended."""
    attempts, loners = _attempts(run)
    for attempt in attempts[1:]:
        ranks = _at_the_end(attempt, stalls)
        if any(rank.stall for rank in ranks) or _has_failed(ranks):
            yield Episode(ranks, is_over=True)
    for attempt in [*attempts, *([each] for each in loners)]:
        for together in _resumed_together(attempt, stalls):
            yield Episode([Rank(each, together.get(each.id)) for each in attempt], is_over=True)


def _attempts(run: Sequence[Process]) -> tuple[list[list[Process]], list[Process]]:
    """Each start of the job's ranks, the latest first, and the processes that are in none."""
    lives: defaultdict[int, list[Process]] = defaultdict(list)
    loners = []
    for process in sorted((each for each in run if each.is_rank), key=lambda each: each.first_ns):
        earlier = [] if process.rank is None else lives[process.rank]
        if process.rank is None or (earlier and _lives_beside(process, earlier[-1])):
            if earlier and process.has_steps and not earlier[-1].has_steps:
                earlier[-1], process = process, earlier[-1]
            loners.append(process)
        else:
            earlier.append(process)
    attempts = []
    while left := [each for each in lives.values() if each]:
        most = max(map(len, left))
        began_ns = min(each[-1].first_ns for each in left if len(each) == most)
        # A rank that was not started again belongs to the attempt in which it ended.
        attempts.append(
            [each.pop() for each in left if len(each) == most or each[-1].last_ns > began_ns]
        )
    return attempts, loners


def _lives_beside(process: Process, earlier: Process) -> bool:
    return process.host == earlier.host and process.first_ns <= earlier.last_ns


def _at_the_end(attempt: Sequence[Process], stalls: Stalls) -> list[Rank]:
    heard_ns = max(process.last_arrived_ns for process in attempt)
    seen_ns: dict[str | None, int] = {}
    for process in attempt:
        seen_ns[process.host] = max(seen_ns.get(process.host, 0), process.last_ns)
    ranks = []
    for process in attempt:
        own = stalls.get(process.id)
        stall = own[-1] if own and own[-1].resumed_ns is None else None
        lag_ns = max(heard_ns - process.last_arrived_ns, seen_ns[process.host] - process.last_ns)
        is_silent = process.state is None and lag_ns >= _SILENT_NS
        ranks.append(Rank(process, stall, process.has_ended, is_silent))
    return ranks


def _longest_pause_ns(attempt: Sequence[Process], stalls: Stalls) -> int:
    earlier = (stall for process in attempt for stall in stalls.get(process.id, ()))
    return max((s.resumed_ns - s.start_ns for s in earlier if s.resumed_ns and s.step), default=0)


def _has_failed(ranks: Sequence[Rank]) -> bool:
    is_over = len(ranks) > 1 and all(rank.has_ended for rank in ranks)
    return is_over and not all(endings.has_exited(rank.process) for rank in ranks)


def _resumed_together(attempt: Sequence[Process], stalls: Stalls) -> Iterator[dict[str, Stall]]:
    """Ranks that stall together do so in the same step, or in two that follow each other."""
    resumed = [
        (stall.step or 0, stall.start_ns, process.id, stall)
        for process in attempt
        for stall in stalls.get(process.id, ())
        if stall.resumed_ns is not None
    ]
    together: dict[str, Stall] = {}
    first_step = 0
    for step, _, process, stall in sorted(resumed, key=lambda each: each[:3]):
        if together and (process in together or step > first_step + 1):
            yield together
            together = {}
        if not together:
            first_step = step
        together[process] = stall
    if together:
        yield together
