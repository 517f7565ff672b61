"""Finds ranks whose collectives differ from their groups', and ranks that left one out."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

from gputrail.sinks.query.hangs.ranks import Collective, Rank, Reason, Role, Verdict, ranks_text
from gputrail.sinks.query.hangs.waits import Waits

_Kind = tuple[str, str, str | None]
_Calls = dict[int, Collective]  # one collective, as each rank issued it


def find_mismatches(ranks: Mapping[int, Rank]) -> dict[int, Verdict]:
    """The verdicts on the odd ranks of each group's first unfinished collective that has any."""
    calls: defaultdict[tuple[str, int, bool], _Calls] = defaultdict(dict)
    for number, rank in ranks.items():
        for each in rank.collectives or ():
            if each.sequence is not None and not each.is_p2p:
                calls[each.group, each.sequence, each.is_span][number] = each
    verdicts: dict[int, Verdict] = {}
    judged_groups = set()
    for (group, *_), issued in sorted(calls.items()):
        is_unfinished = any(each.is_pending for each in issued.values())
        if is_unfinished and group not in judged_groups and (found := _compare(issued, ranks)):
            judged_groups.add(group)
            verdicts = found | verdicts
    return verdicts


def _compare(issued: _Calls, ranks: Mapping[int, Rank]) -> dict[int, Verdict]:
    by_size = len({each.operation for each in issued.values()}) == 1
    sides = defaultdict(list)
    for number, each in issued.items():
        if issued_as := each.size if by_size else each.operation:
            sides[issued_as].append(number)
    if len(sides) < 2:
        return {}
    reason = Reason.DIFFERENT_SIZE if by_size else Reason.DIFFERENT_COLLECTIVE
    largest, second, *_ = ordered = sorted(sides.values(), key=len, reverse=True)

    # A rank that skips a collective puts its next in that one's place.
    for side in ordered:
        others = [number for other in ordered if other is not side for number in other]
        waiter, missed = ranks[others[0]], issued[others[0]]
        is_minority = len(side) <= len(others) and len(ordered) == 2
        if is_minority and all(_has_skipped(ranks[n], issued[n], waiter, missed) for n in side):
            theirs = f"the {_described(missed)} of {ranks_text(others)}"
            return {
                n: _skipped(f"Its {_described(issued[n])} was paired with {theirs}.", issued[n])
                for n in side
            }

    if len(largest) == len(second):
        said = ", and ".join(f"{ranks_text(s)} {_described(issued[s[0]])}" for s in ordered[:3])
        evidence = f"The ranks differ, and no majority says which is right: {said}."
        return {n: Verdict(Role.UNKNOWN, reason, evidence, issued[n]) for s in ordered for n in s}
    usual = f"{ranks_text(largest)} issued {_described(issued[largest[0]])}"
    return {
        n: Verdict(
            Role.CULPRIT, reason, f"It issued {_described(issued[n])}, where {usual}.", issued[n]
        )
        for side in ordered[1:]
        for n in side
    }


def find_skips(ranks: Mapping[int, Rank], waits: Waits) -> dict[int, Verdict]:
    """The verdicts on the ranks that went on without a collective in which others wait."""
    verdicts = {}
    seen = set()
    # A rank that is held up in some other way has a reason not to have come.
    suspects = waits.in_cycles() | (ranks.keys() - waits.of.keys())
    for number, own in waits.of.items():
        missed, wait = own[0]
        if missed is None or missed.is_p2p or wait in seen:
            continue
        seen.add(wait)
        for absent in wait.absent & suspects:
            rank = ranks[absent]
            instead = rank.pending[0] if rank.pending else None
            if rank.has_issued(missed) is False and _has_skipped(
                rank, instead, ranks[number], missed
            ):
                verdicts[absent] = _skipped(f"It went on without {missed}.", instead)
    return verdicts


def _has_skipped(rank: Rank, instead: Collective | None, waiter: Rank, missed: Collective) -> bool:
    """It has if it is in a later step, or has left its usual order while the waiter has not."""
    if rank.step is not None and waiter.step is not None and rank.step != waiter.step:
        return rank.step > waiter.step
    if instead is None:
        return False
    groups = {instead.group, missed.group}
    usual = _usual_in_place_of(rank, instead, groups)
    is_new = _kind(missed) in usual and _kind(instead) not in usual
    is_known = sum(_kind(each) == _kind(instead) for each in rank.collectives or ()) > 1
    return is_new and is_known and _kind(missed) in _usual_in_place_of(waiter, missed, groups)


def _usual_in_place_of(rank: Rank, collective: Collective, groups: set[str]) -> set[_Kind]:
    """What the rank issued in these groups, at earlier times, after what came before this one."""
    issued = [each for each in rank.collectives or () if each.group in groups]
    earlier = [_kind(each) for each in issued[: issued.index(collective)]]
    # Each group's history is cut at its own point, so only the end has them all.
    firsts = {kind[0]: index for index, kind in reversed(list(enumerate(earlier)))}
    whole = earlier[max(max(firsts.values(), default=0) - 1, 0) :]
    return {after for before, after in pairwise(whole) if before == whole[-1]}


def _kind(collective: Collective) -> _Kind:
    return collective.group, collective.operation, collective.size


def _described(collective: Collective) -> str:
    return (
        f"{collective.operation} of {collective.size}" if collective.size else collective.operation
    )


def _skipped(how: str, collective: Collective | None) -> Verdict:
    return Verdict(Role.CULPRIT, Reason.SKIPPED, f"It skipped a collective. {how}", collective)
