"""The `hangs` report: which ranks a job waits for, and where each rank is."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from gputrail.schemas.models.reports import Format, Selection
from gputrail.sinks.query import filters
from gputrail.sinks.query.connection import scratch
from gputrail.sinks.query.hangs.ranks import Reason, Role, ranks_text
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.render import format_duration, format_time, printable, render
from gputrail.sinks.reports.runs import processes_of

Row = dict[str, Any]

_WIDTH = 100
_MAX_HANGS, _MAX_GROUPS, _MAX_FRAMES = 5, 12, 12
_MAX_BRIEF_GROUPS = 4
_AWAITED_NS = 30_000_000_000
_PAUSES = {
    Reason.CHECKPOINT: "a checkpoint",
    Reason.EVALUATION: "an evaluation",
    Reason.COMPILE: "a compile",
    Reason.WORKING: "other work",
    Reason.IDLE: "a prompt",
}


@dataclass(frozen=True)
class Hang:
    """The rows of the view that were judged together, the most telling first."""

    rows: list[Row]

    @property
    def run(self) -> str:
        return str(self.rows[0]["run"])

    @property
    def is_hang(self) -> bool:
        return bool(self.rows[0]["is_hang"])

    @property
    def culprits(self) -> list[Row]:
        return [row for row in self.rows if row["role"] == Role.CULPRIT]

    @property
    def duration_ns(self) -> int:
        return max(row["duration_ns"] or 0 for row in self.rows)

    @property
    def has_ended(self) -> bool:
        return all(row["has_ended"] is not False for row in self.rows)

    @property
    def waiting(self) -> list[Row]:
        return [r for r in self.rows if r["waits_for"] or r["reason"] == Reason.ALL_ARRIVED]

    def headline(self, has_resumed: bool = False) -> str:
        """It says no more than is known: a pause looks like a hang for as long as it lasts."""
        reasons = {row["reason"] for row in self.rows}
        was_cut_short = self.has_ended and {r["reason"] for r in self.culprits} == {Reason.STUCK}
        if self.is_hang and reasons != {Reason.STUCK} and not was_cut_short:
            state = "hung" if self.has_ended else "hangs"
            state = "failed" if self.has_ended and not self.duration_ns else state
            if not self.culprits:
                return f"The job {state}, and no rank can be named as the culprit."
            verb = "culprit is" if len(self.culprits) == 1 else "culprits are"
            return f"The job {state}, and the {verb} {who(self.culprits)}."
        if pause := self.known_pause():
            return pause
        is_over = has_resumed or self.has_ended
        subject = "The process" if len(self.rows) == 1 else "The job"
        lasted = format_duration(self.duration_ns)
        text = f"{subject} {'made' if is_over else 'has made'} no step for {lasted}"
        if self.waiting and self.culprits:
            text += f", and {'waited' if is_over else 'waits'} for {who(self.culprits)}"
        elif not self.waiting and len(self.rows) > 1:
            text += ", with no rank waiting for another"
        if has_resumed:
            return f"{text}."
        if self.is_hang and self.has_ended:
            return f"{text}. It never went on."
        if self.is_hang:
            return f"{text}, which is long enough to be taken for a hang."
        return f"{text}. That may {'have been' if is_over else 'be'} a pause or a hang."

    def known_pause(self) -> str | None:
        """What keeps it from being called a hang, other than its length."""
        if self.culprits or self.is_hang:
            return None
        reasons = {row["reason"] for row in self.rows}
        for reason, pause in _PAUSES.items():
            if reason in reasons:
                return f"The steps pause for {pause}, which is no hang."
        if reasons == {Reason.STOPPED}:
            return "The whole job is suspended."
        if reasons == {Reason.STUCK, Reason.ENDED}:
            return "Some ranks have ended, and the rest are still in their own code."
        if Reason.RUNNING in reasons:
            return "Some ranks have stalled, and others have not said so. Whether it hangs is open."
        return None


def who(rows: Sequence[Row]) -> str:
    if rows[0]["rank"] is None:
        return f"process {rows[0]['pid']}"
    return ranks_text(row["rank"] for row in rows)


def alike(rows: Sequence[Row]) -> list[list[Row]]:
    """Puts together the ranks that have the same verdict and the same stack."""
    groups = defaultdict(list)
    for row in rows:
        key = row["role"], row["evidence"], row["collective"], tuple(row["stack"] or ())
        groups[key].append(row)
    return list(groups.values())


def sentences(group: Sequence[Row]) -> str:
    """What a group of ranks is doing, on one line."""
    row, subject = group[0], who(group)
    place = f", in {row['collective']}" if row["collective"] else ""
    place += f", at {row['location']}" if row["location"] else ""
    return f"{subject[0].upper()}{subject[1:]}{place}: {row['evidence']}"


def _selected(view: str, selection: Selection) -> str:
    """All the rows of each hang that has a selected one, and which those are."""
    # A hang that is open goes on until now.
    is_open = "has_ended IS false AND duration_ns IS NOT NULL" if view == "hangs" else "false"
    last_ns = f"if({is_open}, epoch_ns(now()), since_ns + coalesce(duration_ns, 0))"
    in_time = filters.may_be_in_time(
        selection, "min(since_ns) OVER together", f"max({last_ns}) OVER together"
    )
    return f"""
        SELECT *, coalesce({filters.labelled(selection)}, false) AS is_selected FROM {view}
        WINDOW together AS (PARTITION BY episode)
        QUALIFY bool_or(is_selected) OVER together AND {in_time}
        ORDER BY episode DESC, role != 'culprit', role = 'waiting', rank, process"""


def find_hangs(store: Store, selection: Selection, view: str = "hangs") -> list[Hang]:
    """The latest first. Each has all its ranks, whichever were selected."""
    episodes = defaultdict(list)
    for row in store.sql(_selected(view, selection)).to_arrow_table().to_pylist():
        episodes[row["episode"]].append(row)
    return [Hang(rows) for rows in episodes.values()]


def print_hangs(
    store: Store, selection: Selection, past: bool, form: Format, out: TextIO
) -> list[str]:
    """Print the hangs, and return notes."""
    view = "past_hangs" if past else "hangs"
    if form is not Format.TABLE:
        rows = scratch().from_arrow(store.sql(_selected(view, selection)).to_arrow_table())
        render(rows.filter("is_selected").project("* EXCLUDE (is_selected)"), form, out)
        return []
    hangs = find_hangs(store, selection, view)
    if not hangs:
        if past:
            return ["no stall has come to an end in this selection."]
        return ["no process has reported a hang. --past lists the stalls that have ended."]
    out.write("\n".join("".join(_lines(hang, past)) for hang in hangs[:_MAX_HANGS]))
    if len(hangs) > _MAX_HANGS:
        return [
            f"these are the latest {_MAX_HANGS} of {len(hangs):,}. Choose others with --run or "
            "--until, or use --format json."
        ]
    return []


def _wrapped(text: str, indent: str = "") -> str:
    filled = textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return f"{filled}\n"


def _lines(hang: Hang, past: bool) -> Iterator[str]:
    yield _wrapped(_heading(hang, past))
    yield _wrapped(hang.headline(has_resumed=past and not hang.has_ended))
    groups = alike([row for row in hang.rows if row["is_selected"]])
    for group in groups[:_MAX_GROUPS]:
        row = group[0]
        hosts = {each["host"] for each in group}
        title = f"{row['role']}: {who(group)}"
        title += f" on {row['host']}" if len(hosts) == 1 and row["host"] else ""
        title += (
            f", pid {row['pid']}"
            if len(group) == 1 and None not in (row["rank"], row["pid"])
            else ""
        )
        title += f" ({row['reason']})" if row["reason"] != row["role"] else ""
        title += f", in {row['collective']}" if row["collective"] else ""
        yield "\n" + _wrapped(title)
        yield _wrapped(row["evidence"], "  ")
        yield from _stack_lines(row["stack"] or [], row["location"])
    if left_out := [row for group in groups[_MAX_GROUPS:] for row in group]:
        yield "\n" + _wrapped(f"--rank or --format json shows the rest: {who(left_out)}.")


def _heading(hang: Hang, past: bool) -> str:
    first = hang.rows[0]
    named = {name: first[name] for name in ("service", "version")}
    text = ", ".join([f"Run {hang.run}", *(f"{k} {v}" for k, v in named.items() if v)])
    if times := [row["since_ns"] for row in hang.rows if row["since_ns"] is not None]:
        text += f": no progress from {format_time(min(times))}"
        text += f", for {format_duration(hang.duration_ns)}" if hang.duration_ns else ""
    if hang.has_ended:
        return f"{text}. Its ranks were started again." if past else f"{text}. It has ended."
    return f"{text}. Then it went on." if past else f"{text}."


def _stack_lines(stack: list[str | None], location: str | None) -> Iterator[str]:
    """The innermost frames, and the program's own if it is further out. `>` marks that one."""
    frames = [frame or "?" for frame in stack]
    own = max((i for i, frame in enumerate(frames) if frame == location), default=len(frames))
    previous = -1
    for index, frame in enumerate(frames):
        if index == own or index >= len(frames) - _MAX_FRAMES:
            if index > previous + 1:
                yield "    ...\n"
            yield f"  {'>' if index == own else ' '} {printable(frame)}\n"
            previous = index


def describe_open_hangs(store: Store, run: str) -> list[tuple[str, str]]:
    """A key and a few lines for each hang of the run, and for each wait that may become one."""
    with store.narrowed(processes_of(store, run)):
        hangs = find_hangs(store, Selection())
    return [(_key(hang), _brief(hang)) for hang in hangs if _is_worth_telling(hang)]


def _is_worth_telling(hang: Hang) -> bool:
    may_be_one = hang.waiting and not hang.known_pause()
    return bool(hang.is_hang or may_be_one) and _is_settled(hang)


def _is_settled(hang: Hang) -> bool:
    """A rank that has yet to report could change the verdict. It is not awaited for ever."""
    is_awaited = any(row["reason"] == Reason.RUNNING for row in hang.rows)
    return not is_awaited or hang.duration_ns > _AWAITED_NS


def _key(hang: Hang) -> str:
    """A hang's is the start of one process's stall, which stays the same when the ranks are ended.
    A wait's is its places in the code, so that a pause that recurs has one key."""
    if not hang.is_hang:
        places = {row["location"] or row["reason"] for row in hang.culprits or hang.waiting}
        return f"wait at {sorted(places)}"
    rows = [row for row in hang.rows if row["process"]]
    first = min(rows, key=lambda row: (row["duration_ns"] is None, row["process"]))
    return f"{hang.run} {first['process']} {first['since_ns']}"


def _brief(hang: Hang) -> str:
    groups = alike(hang.rows)[:_MAX_BRIEF_GROUPS]
    return "\n".join(map(printable, [hang.headline(), *map(sentences, groups)]))
