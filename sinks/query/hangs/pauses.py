"""Tells a hang from a pause. While it lasts only its length can, unless the job cannot go on."""

from collections.abc import Sequence

from gputrail.sinks.query.hangs import endings
from gputrail.sinks.query.hangs.episodes import Episode
from gputrail.sinks.query.hangs.ranks import Rank, Reason, Verdict
from gputrail.sinks.query.hangs.verdicts import MAX_PAUSE_MINUTES, Judgement

# A stall is a hang once it has lasted this many times as long as it took to be reported. Reports
# come at each doubling, so by default that is at 80 s, and at 320 s if no rank waits.
_TIMES_IF_AWAITED, _TIMES_OTHERWISE = 10, 40
# It must also have outlasted the job's earlier pauses by this much.
_TIMES_EARLIER_PAUSES = 1.5
_FINAL = {
    *(Reason.DEAD, Reason.EXITED, Reason.CYCLE),
    *(Reason.DIFFERENT_COLLECTIVE, Reason.DIFFERENT_SIZE),
}


def is_hang(episode: Episode, judgement: Judgement) -> bool:
    ranks, verdicts = episode.ranks, judgement.verdicts.values()
    if not judgement.may_hang or any(rank.stall and rank.stall.resumed_ns for rank in ranks):
        return False
    if any(map(_is_final, verdicts)) or any(map(_never_went_on, ranks)):
        return True
    is_awaited = any(each.waits_for or each.reason is Reason.ALL_ARRIVED for each in verdicts)
    times = _TIMES_IF_AWAITED if is_awaited else _TIMES_OTHERWISE
    return _has_lasted(ranks, times, episode.longest_pause_ns)


def _is_final(verdict: Verdict) -> bool:
    """A rank that is late with a collective may yet issue it, unless it waits in another."""
    return verdict.reason in _FINAL or (
        verdict.reason is Reason.SKIPPED and bool(verdict.collective)
    )


def _never_went_on(rank: Rank) -> bool:
    """Flight Recorder writes its dumps when a collective has timed out."""
    was_left = rank.has_ended and rank.ended_in_a_collective
    return was_left or endings.is_victim(rank) or rank.process.is_import


def _has_lasted(ranks: Sequence[Rank], times: int, longest_pause_ns: int) -> bool:
    """By the reports, as a rank may have moved on since its last. Some can make no further one."""
    able = [r for r in ranks if r.stall and not (r.is_stopped or r.is_silent or r.has_ended)]
    stalls = [rank.stall for rank in able or ranks if rank.stall and not rank.is_stopped]
    if not stalls:
        return False
    noticed_ns = min(stall.first_reported_ns - stall.start_ns for stall in stalls)
    limit_ns = max(times * noticed_ns, _TIMES_EARLIER_PAUSES * longest_pause_ns)
    worked_ns = max(stall.quiet_since_ns - stall.start_ns for stall in stalls)
    lasted_ns = max(stall.reported_ns - stall.start_ns for stall in stalls)
    return lasted_ns - worked_ns >= min(limit_ns, MAX_PAUSE_MINUTES * 60e9)
