"""The tables behind the views `hangs` and `past_hangs`."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from gputrail.sinks.query.hangs import endings, evidence, pauses
from gputrail.sinks.query.hangs.episodes import Episode, latest_episodes, past_episodes
from gputrail.sinks.query.hangs.ranks import Rank, Role, Verdict
from gputrail.sinks.query.hangs.verdicts import Judgement, judge

_INT, _TEXT = pa.int64(), pa.string()
SCHEMA = pa.schema(
    [
        *((name, _TEXT) for name in ("run", "process", "role", "reason", "evidence", "phase")),
        *((name, _INT) for name in ("episode", "rank", "step", "since_ns", "duration_ns")),
        *((name, pa.bool_()) for name in ("is_hang", "holds_gil", "has_ended")),
        ("collective", _TEXT),
        *((name, pa.list_(_TEXT)) for name in ("functions", "files", "package_folders")),
        *((name, pa.list_(_INT)) for name in ("lines", "waits_for")),
    ]
)
# `waits_for` lists no more than this, or a thousand ranks could each list a thousand.
_MAX_AWAITED = 64


def latest_hangs(sql: evidence.Sql) -> pa.Table:
    stalls, now_ns = evidence.read_stalls(sql), time.time_ns()
    runs = evidence.read_runs(sql).values()
    return _table(sql, [each for run in runs for each in latest_episodes(run, stalls, now_ns)])


def past_hangs(sql: evidence.Sql) -> pa.Table:
    stalls, runs = evidence.read_stalls(sql), evidence.read_runs(sql).values()
    return _table(sql, [each for run in runs for each in past_episodes(run, stalls)])


def _table(sql: evidence.Sql, episodes: list[Episode]) -> pa.Table:
    ranks = [rank for episode in episodes for rank in episode.ranks]
    evidence.add_reports(sql, ranks)
    evidence.add_open_waits(sql, ranks)
    with_an_end = (each for each in episodes if any(rank.has_ended for rank in each.ranks))
    evidence.add_last_spans(sql, (rank for episode in with_an_end for rank in episode.ranks))
    current = [replace(e, ranks=endings.without_outdated_reports(e.ranks)) for e in episodes]
    return pa.Table.from_pylist(list(rows_of(current)), SCHEMA)


def rows_of(episodes: Iterable[Episode]) -> Iterator[dict[str, Any]]:
    for number, episode in enumerate(sorted(episodes, key=_began_ns), 1):
        if not _has_stopped(episode):
            continue
        judgement = judge(episode.ranks)
        if not _is_shown(episode, judgement):
            continue
        run = episode.ranks[0].process.run
        common = {"run": run, "episode": number, "is_hang": pauses.is_hang(episode, judgement)}
        for rank, verdict in judgement.verdicts.items():
            yield common | _of_verdict(verdict) | _of_rank(rank, verdict)
        for rank_number, verdict in judgement.unrecorded.items():
            yield common | _of_verdict(verdict) | {"rank": rank_number}


def _began_ns(episode: Episode) -> int:
    return min(r.stall.start_ns if r.stall else r.process.last_ns for r in episode.ranks)


def _has_stopped(episode: Episode) -> bool:
    """False for a job that is healthy, or that came to its end or was asked to."""
    ranks = episode.ranks
    if all(rank.process.is_import for rank in ranks):
        return any(rank.pending for rank in ranks)
    if not episode.is_over and _has_finished(episode):
        return False
    was_left_waiting = any(rank.ended_in_a_collective for rank in ranks)
    if any((rank.stall or rank.has_failed_collective) and not rank.has_ended for rank in ranks):
        return True
    if any(rank.stall for rank in ranks):
        has_finished = all(endings.has_exited(rank.process) for rank in ranks if rank.stall)
        return was_left_waiting or not (has_finished or episode.has_succeeded)
    if episode.may_restart:
        return False
    killed = sum(endings.was_killed(rank.process) for rank in ranks)
    if 0 < killed < len(ranks):
        return not any(endings.was_interrupted(rank.process) for rank in ranks) and (
            not episode.was_asked_to_end or any(map(endings.is_victim, ranks))
        )
    if episode.was_asked_to_end or any(endings.was_interrupted(rank.process) for rank in ranks):
        return False
    # When all get a signal, one may see its collective fail just before its own signal comes.
    victims = [rank for rank in ranks if endings.is_victim(rank)]
    has_survivor = any(rank.process.state == "stopped" for rank in victims)
    has_failed = has_survivor or len(victims) >= len(ranks) - 1
    return was_left_waiting and (has_failed or any(map(endings.ended_by_itself, ranks)))


def _has_finished(episode: Episode) -> bool:
    """Whether it ended well, if with a collective that it never waited for. A shell can exit with 0
    after its job failed, so the ranks must agree."""
    ranks = episode.ranks
    has_exited = all(rank.has_ended and endings.has_exited(rank.process) for rank in ranks)
    return has_exited and not any(map(endings.is_victim, ranks))


def _is_shown(episode: Episode, judgement: Judgement) -> bool:
    """A pause that was under way when the job ended is over, and was no hang."""
    is_alive = not all(rank.has_ended for rank in episode.ranks)
    return judgement.may_hang or episode.is_over or is_alive


def _of_verdict(verdict: Verdict) -> dict[str, Any]:
    return {
        "role": verdict.role.value,
        "reason": verdict.reason.value,
        "evidence": verdict.evidence,
        "collective": verdict.collective and str(verdict.collective),
        "waits_for": verdict.waits_for[:_MAX_AWAITED],
    }


def _of_rank(rank: Rank, verdict: Verdict) -> dict[str, Any]:
    process, stall, thread = rank.process, rank.stall, rank.thread
    row: dict[str, Any] = {
        "process": process.id,
        "rank": rank.number,
        "step": rank.step,
        "phase": rank.phase,
        "has_ended": rank.has_ended,
        "package_folders": rank.package_folders,
    }
    if stall:
        row["since_ns"] = stall.start_ns or None  # An empty dump has no time.
        until_ns = stall.resumed_ns or max(process.last_ns, stall.reported_ns)
        if not process.is_import:  # A dump does not say when it was made.
            row["duration_ns"] = min(max(until_ns - stall.start_ns, 0), 2**63 - 1)
    elif rank.pending and verdict.role is Role.WAITING:
        row["since_ns"] = rank.pending[0].created_ns
    elif rank.has_ended or rank.is_silent:
        row["since_ns"] = process.last_ns
    if thread:
        row |= {"functions": thread.functions, "files": thread.files, "lines": thread.lines}
        row["holds_gil"] = None if process.is_import else rank.gil_holder is not None
    return row
