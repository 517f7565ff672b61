"""Who waits for whom. It compares sequence numbers and never times, as hosts' clocks differ."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gputrail.sinks.query.hangs.ranks import Collective, Rank

# In these, one rank can finish before all the others have begun.
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_WORLD, _MAX_RANKS = "0", 100_000  # the name of the group of all ranks, and a bound on it
_WAITING_FILE = re.compile(r"/torch/distributed/(distributed_c10d|c10d_logger|rendezvous)\.py$")


@dataclass(frozen=True, eq=False)
class Wait:
    """One collective or message. All the ranks that wait in it share this object, so that the
    graph grows with the number of ranks and not with its square."""

    absent: frozenset[int]
    finished: frozenset[int] = frozenset()


def is_in_a_wait(rank: Rank) -> bool:
    """Whether its ranges or its stack show it waiting, whatever is known of its collectives."""
    files = rank.thread.files if rank.thread else []
    return bool(rank.has_open_wait or (files and _WAITING_FILE.search(files[-1])))


class Waits:
    """`gone` are ranks that can finish nothing more, whatever they had issued."""

    def __init__(self, ranks: Mapping[int, Rank], gone: set[int]) -> None:
        self._ranks, self._gone = ranks, gone
        self.groups = {name: each for rank in ranks.values() for name, each in rank.groups.items()}
        # Gloo's dumps do not list a group's ranks. Those that have used it are among them.
        self._users = defaultdict(list)
        for number, rank in ranks.items():
            for name in rank.last_sequences:
                self._users[name].append(number)
        if _WORLD in self._users and _WORLD not in self.groups and max(ranks) < _MAX_RANKS:
            self.groups[_WORLD] = tuple(range(max(ranks) + 1))
        self._shared: dict[tuple[str, int | None, bool], Wait] = {}
        waiters = {
            number: rank
            for number, rank in ranks.items()
            if number not in gone and not rank.is_progressing
        }
        # A rank that waits in something that is not known may wait for any rank that does not wait.
        idle = (n for n, r in ranks.items() if n in gone or not (r.pending or is_in_a_wait(r)))
        unrecorded = {n for group in self.groups.values() for n in group} - ranks.keys()
        self._unknown = Wait(frozenset(idle) | unrecorded)
        # The waits of each rank that is in any, with its oldest pending collective first.
        self.of: dict[int, list[tuple[Collective | None, Wait]]] = {
            number: waits for number, rank in waiters.items() if (waits := self._of(number, rank))
        }

    def _of(self, number: int, rank: Rank) -> list[tuple[Collective | None, Wait]]:
        if not rank.pending:
            return [(None, self._unknown)] if is_in_a_wait(rank) else []
        waits: list[tuple[Collective | None, Wait]] = []
        for collective in rank.pending:
            if collective.is_p2p:
                wait = self._for_peer(number, collective, is_first=not waits)
            else:
                wait = self._for_group(collective, is_first=not waits)
            waits.append((collective, wait))
            if wait.finished and not wait.absent and len(waits) == 1:
                break  # The others are past it, so all that follows is queued behind its own GPU.
        return waits

    def _for_peer(self, number: int, message: Collective, is_first: bool) -> Wait:
        if message.peer is None:  # a receive from any rank
            return self._unknown
        peer = self._ranks.get(message.peer)
        if peer and message.peer not in self._gone:
            for other in peer.pending[:1] if is_first else peer.pending:
                is_opposite = other.operation[:4] != message.operation[:4]
                if (other.group, other.peer) == (message.group, number) and is_opposite:
                    return Wait(frozenset())
        return Wait(frozenset([message.peer]))

    def _for_group(self, collective: Collective, is_first: bool) -> Wait:
        key = collective.group, collective.sequence, is_first
        if key not in self._shared:
            members = self.groups.get(collective.group)
            wait = self._among(members or self._users[collective.group], collective, is_first)
            self._shared[key] = wait if members or wait.absent else self._unknown
        return self._shared[key]

    def _among(self, members: Iterable[int], collective: Collective, is_first: bool) -> Wait:
        absent, unsure, finished = set(), set(), set()
        for number in members:
            rank = self._ranks.get(number)
            issued = rank.has_issued(collective) if rank else None
            if number in self._gone or issued is False:
                absent.add(number)
            elif rank is None or issued is None:
                unsure.add(number)
            elif rank.has_finished(collective):
                finished.add(number)
            elif is_first and not rank.pending[0].is_same_as(collective):
                absent.add(number)  # It has issued it, but its GPU has not got there.
        if not finished or collective.operation in _ROOTED:
            absent |= unsure
        return Wait(frozenset(absent), frozenset(finished))

    def awaited(self) -> set[int]:
        """The ranks that any rank waits for."""
        return {number for wait in self._waiters() for number in wait.absent}

    def is_blocked(self, number: int) -> bool:
        return any(wait.absent for _, wait in self.of.get(number, ()))

    def behind(self, roots: Iterable[int]) -> set[int]:
        """The ranks that wait for any of these, directly or through others."""
        waiters = self._waiters()
        missed_in = defaultdict(list)
        for wait in waiters:
            for number in wait.absent:
                missed_in[number].append(wait)
        found: set[int] = set()
        queue = list(roots)
        while queue:
            for wait in missed_in.pop(queue.pop(), ()):
                queue += waiters.get(wait, ())
                found.update(waiters.pop(wait, ()))
        return found

    def in_cycles(self) -> set[int]:
        """The ranks that wait for each other, and for no rank that is free to move."""
        free = [number for number in self.awaited() if not self.is_blocked(number)]
        left = set(filter(self.is_blocked, self.of)) - self.behind(free)
        while True:
            waits = {wait for number in left for _, wait in self.of[number]}
            awaited = left & {number for wait in waits for number in wait.absent}
            if awaited == left:
                return left
            left = awaited

    def _waiters(self) -> dict[Wait, list[int]]:
        waiters = defaultdict(list)
        for number, waits in self.of.items():
            for _, wait in waits:
                waiters[wait].append(number)
        return waiters
