"""The cause `hang`, from the view `hangs`."""

from gputrail.schemas.models.reports import Selection
from gputrail.sinks.query import filters
from gputrail.sinks.query.hangs.ranks import Reason
from gputrail.sinks.reports.explain.costs import Account
from gputrail.sinks.reports.explain.findings import Finding
from gputrail.sinks.reports.explain.judged import Judged
from gputrail.sinks.reports.hangs import Hang, alike, find_hangs, sentences
from gputrail.sinks.reports.render import format_duration

_MAX_GROUPS = 3
# Without a report of its own, a process may be hung if its step has lasted this long, ten usual
# steps, and twice its slowest.
_MIN_UNREPORTED_NS = 30_000_000_000

_SAME_CALLS = "Make every rank issue the same collectives, in the same order and of the same sizes."
_ADVICE = {
    Reason.STUCK: "Look at what that line waits for.",
    Reason.STOPPED: "Continue it with `kill -CONT`, or detach its debugger.",
    Reason.DEAD: "Read the log of each dead rank, and `dmesg` for a kill for lack of memory.",
    Reason.EXITED: "Give every rank the same number of batches, or use DDP's `join()`.",
    Reason.SKIPPED: _SAME_CALLS,
    Reason.DIFFERENT_COLLECTIVE: _SAME_CALLS,
    Reason.DIFFERENT_SIZE: _SAME_CALLS,
    Reason.CYCLE: _SAME_CALLS,
    Reason.GPU: "Look for an Xid error in `dmesg` on its host, and check its GPU and links.",
    Reason.SILENT: "Check that its host is up.",
    Reason.NOT_RECORDED: "Record every rank.",
}


def check(judged: Judged, selection: Selection, run: str, account: Account) -> list[Finding]:
    hangs = find_hangs(judged.store, selection)
    for pause in (hang for hang in hangs if not hang.is_hang):
        said = account.notes if pause.known_pause() else account.unknowns
        said["pause"] = f"{pause.headline()} See: gputrail hangs"
    if not hangs and selection.until_ns is None:
        _check_unreported(judged, account)
    if not all(hang.known_pause() for hang in hangs):  # More steps are not what such a job needs.
        account.unknowns.pop("steps", None)
    steps_ns = max((process.total_ns for process in judged.processes), default=0)
    return [_finding(hang, run, steps_ns) for hang in hangs if hang.is_hang]


def _finding(hang: Hang, run: str, steps_ns: int) -> Finding:
    first = hang.rows[0]
    advice = _ADVICE.get(first["reason"], "")
    return Finding(
        "hang",
        [row["rank"] for row in hang.culprits if row["rank"] is not None],
        first["location"] if hang.culprits else None,
        hang.duration_ns,
        hang.duration_ns / max(hang.duration_ns + steps_ns, 1),
        " ".join([hang.headline(), *map(sentences, alike(hang.rows)[:_MAX_GROUPS])]),
        f"{advice} `gputrail hangs` has every rank's stack.".lstrip(),
        "SELECT rank, role, reason, collective, location, evidence FROM hangs "
        f"WHERE run = {filters.literal(run)} ORDER BY role, rank",
    )


def _check_unreported(judged: Judged, account: Account) -> None:
    """An older recorder reports no stalls, and its silence must not read as an all-clear."""
    rows = judged.store.sql("SELECT process, last_seen_ns FROM _processes WHERE ended IS NULL")
    last_seen = dict(rows.fetchall())
    for process in judged.processes:
        open_ns = last_seen.get(process.id, 0) - process.until_ns
        least_ns = max(_MIN_UNREPORTED_NS, 10 * process.median_ns, 2 * process.slowest_ns)
        if process.count and open_ns >= least_ns:
            account.unknowns["stopped"] = (
                f"No step ended in a process's last {format_duration(open_ns)}, and it has "
                'reported no stall. See: gputrail sql "from open_ranges"'
            )
