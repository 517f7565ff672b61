"""The `timeline` report: how each GPU's time was spent, and why it was idle."""

from dataclasses import replace
from typing import TextIO

import duckdb

from gputrail.schemas.models.reports import Format, Selection, TimelineRows
from gputrail.sinks.query import filters
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.caveats import (
    EFFECT_OF_GRAPHS_ON_BUSY_TIME,
    WHY_FOLDED,
    folded,
    graph_note,
    has_whole_graphs,
)
from gputrail.sinks.reports.columns import BY_PROCESS, Column, process_columns, show, tail_of
from gputrail.sinks.reports.no_match import what_there_is
from gputrail.sinks.reports.render import format_duration, render
from gputrail.sinks.reports.view_rows import selected_rows

_NOTABLE_SHARE_OF_IDLE = 0.1
# The table's late ranges come from about this many raw events, of the processes that were alive
# within this time of the last work.
_EVENTS_IN_TABLE, _ALIVE_NS = 2_000_000, 60 * 10**9
# Where few are raw, the summaries between them are most of the work.
_LONGEST_IN_TABLE_NS = 600 * 10**9

_DEVICE = Column("device", "device")
_BUSY = [
    Column("span", "span_ns", format_duration),
    Column("busy", "busy_ns", format_duration),
    Column("busy %", "100 * busy_ns::DOUBLE / nullif(span_ns, 0)", "{:.1f}".format),
]
_WORK = [
    Column("compute", "compute_ns", format_duration),
    Column("comm", "comm_ns", format_duration),
    Column("exposed", "exposed_comm_ns", format_duration),
    Column("copies", "memcpy_ns", format_duration),
]
_WORK_WITH_GRAPHS = [
    Column("graphs", "graph_ns", format_duration),
    Column("compute", "compute_ns", format_duration),
    Column("comm", "comm_ns", format_duration),
    Column(
        "min exposed", "coalesce(exposed_comm_ns, nullif(min_exposed_comm_ns, 0))", format_duration
    ),
    Column("copies", "memcpy_ns", format_duration),
]
_IDLE = [
    Column("idle", "idle_ns", format_duration),
    Column("late", "idle_late_ns", format_duration),
    Column("waiting", "idle_waiting_ns", format_duration),
    Column("other", "idle_other_ns", format_duration),
]
_FOLDED = [
    Column("folded", "folded_ns", format_duration),
    Column("work in it", "folded_work_ns", format_duration),
]
_LATE = [
    Column("late", "late_ns", format_duration),
    Column("gaps", "gap_count", "{:,}".format),
    Column("longest", "longest_ns", format_duration),
    Column("the host was in", tail_of("path")),
]


def print_timeline(
    store: Store, selection: Selection, rows: TimelineRows, limit: int, form: Format, out: TextIO
) -> list[str]:
    """Print the report, and return notes. CSV and JSON have the columns of one view."""
    store.spill_early()
    if rows is TimelineRows.LATE:
        late = _worst_ranges(store, selection, limit)
        if show(late, [*process_columns(late), _DEVICE, *_LATE], out, form):
            return _ranges_leave_out(store, selection)
        totals = selected_rows(store, "gpu_timeline", selection)
        notes = _notes(store, selection, totals)
        notes += _ranges_leave_out(store, selection)
        return ["no launch was seen to be late.", *notes] if len(totals) else notes

    by_step = rows is TimelineRows.STEPS
    totals = selected_rows(store, "gpu_steps" if by_step else "gpu_timeline", selection)
    totals = totals.order(f"{BY_PROCESS}, step" if by_step else BY_PROCESS)
    times = _BUSY + (_WORK_WITH_GRAPHS if _has_graphs(totals) else _WORK) + _IDLE
    notes = _notes(store, selection, totals)
    if form is not Format.TABLE:
        render(totals, form, out)
    elif by_step:
        show(totals, [*process_columns(totals), _DEVICE, Column("step", "step"), *times], out)
    else:
        labels = [*process_columns(totals), _DEVICE]
        has_folded = len(totals.filter("folded_ns > 0")) > 0
        show(totals, labels + times + (_FOLDED if has_folded else []), out)
        if len(totals.filter("idle_late_ns > 0")):
            notes += _print_late_ranges(store, selection, totals, limit, labels, out)
            notes += _ranges_leave_out(store, selection)
    if by_step and len(totals) and not len(totals.filter("step IS NOT NULL")):
        notes.append(f"this GPU work has no steps. {_how_to_get_steps(store, totals)}")
    return notes


def _print_late_ranges(
    store: Store,
    selection: Selection,
    totals: duckdb.DuckDBPyRelation,
    limit: int,
    labels: list[Column],
    out: TextIO,
) -> list[str]:
    """Each gap takes a sort and several joins, so of a large selection only the end is read."""
    [(first_ns, last_ns)] = totals.aggregate(
        "min(first_ns), max(first_ns::HUGEINT + span_ns + folded_ns)"
    ).fetchall()
    [(events, events_a_ns)] = store.rows(
        f"""SELECT sum(raw), sum(raw / greatest(last_seen_ns - first_seen_ns, 1))
                             FILTER (last_seen_ns >= {last_ns - _ALIVE_NS})
            FROM (SELECT *, events_stored - events_folded AS raw FROM _processes)
            SEMI JOIN {filters.selected_processes(selection)} USING (process)"""
    )
    heading, notes = "While the GPU was idle and its next work had not been launched", []
    length_ns = round(_EVENTS_IN_TABLE / events_a_ns) if events_a_ns else last_ns - first_ns
    length_ns = min(length_ns, _LONGEST_IN_TABLE_NS)
    if (events or 0) > _EVENTS_IN_TABLE and length_ns < last_ns - first_ns:
        length_ns = _shortened_by_bursts(store, selection, last_ns, length_ns)
        selection = replace(selection, since_ns=last_ns - length_ns)
        heading += f", in the last {format_duration(length_ns)}"
        notes.append("the host's ranges are those of the selection's end. For all of it: --late")
    out.write(f"\n{heading}:\n")
    show(_worst_ranges(store, selection, limit), labels + _LATE, out)
    return notes


def _shortened_by_bursts(store: Store, selection: Selection, last_ns: int, length_ns: int) -> int:
    """The length came from the mean rate, and the end of the selection may have far more events."""
    [(seconds,)] = store.rows(
        f"""SELECT min(seconds) FROM (
                SELECT ({last_ns} - start_ns) // {10**9} + 1 AS seconds FROM _spans
                WHERE start_ns BETWEEN {last_ns - length_ns} AND {last_ns}
                  AND {filters.labelled(selection)}
                GROUP BY seconds
                QUALIFY sum(count(*)) OVER (ORDER BY seconds) > {_EVENTS_IN_TABLE})"""
    )
    return min(length_ns, seconds * 10**9) if seconds else length_ns


def _ranges_leave_out(store: Store, selection: Selection) -> list[str]:
    if not folded(store, selection):
        return []
    return [f"the host's ranges are those of raw steps only. Others were folded, {WHY_FOLDED}."]


def _has_graphs(totals: duckdb.DuckDBPyRelation) -> bool:
    return len(totals.filter("graph_ns > 0")) > 0


def _how_to_get_steps(store: Store, totals: duckdb.DuckDBPyRelation) -> str:
    advice = {
        False: "Call gputrail.step() once in each.",
        True: "An imported trace gets them from ranges named ProfilerStep#N, which torch.profiler "
        "writes if it has a schedule and its step() is called.",
    }
    origins = store.rows(
        "SELECT DISTINCT ended IS NOT DISTINCT FROM 'imported' FROM _processes "
        "WHERE process IN $processes::VARCHAR[] ORDER BY ALL",
        {"processes": [process for (process,) in totals.project("process").fetchall()]},
    )
    return " ".join(advice[imported] for (imported,) in origins)


def _worst_ranges(store: Store, selection: Selection, limit: int) -> duckdb.DuckDBPyRelation:
    ranges = selected_rows(store, "gpu_late_ranges", selection)
    return ranges.order(f"late_ns DESC, {BY_PROCESS}, path").limit(limit)


def _notes(store: Store, selection: Selection, totals: duckdb.DuckDBPyRelation) -> list[str]:
    [(rows, idle_ns, other_ns, comm_ns, ranks)] = totals.aggregate(
        "count(*), sum(idle_ns), sum(idle_other_ns), sum(comm_ns), count(DISTINCT rank)"
    ).fetchall()
    notes = _left_out(store, selection, totals)
    if rows == 0 and not notes:
        return [f"no kernel, copy or memset matches. {_why_no_work(store, selection)}"]
    # The rows are cut at the exact times, but lack the graphs that were folded.
    has_graphs = _has_graphs(totals) or (bool(notes) and has_whole_graphs(store, selection))
    if has_graphs:
        notes.append(graph_note(EFFECT_OF_GRAPHS_ON_BUSY_TIME))
    if other_ns and other_ns >= idle_ns * _NOTABLE_SHARE_OF_IDLE:
        notes.append(
            f"{other_ns / idle_ns:.0%} of the idle time is `other`: it came before work whose "
            "launch was not recorded, so its cause is not known."
        )
    if ranks > 1 and comm_ns == 0 and not has_graphs:
        notes.append(
            "no kernel of these ranks is known to communicate. If one does, name it with "
            "--comm-kernels."
        )
    return notes


def _left_out(store: Store, selection: Selection, totals: duckdb.DuckDBPyRelation) -> list[str]:
    if not folded(store, selection):
        return []
    by_step = "step" in totals.columns
    devices = selected_rows(store, "gpu_timeline", selection) if by_step else totals
    [(whole_ns, folded_ns, work_ns)] = devices.aggregate(
        "coalesce(sum(span_ns), 0), sum(folded_ns), sum(folded_work_ns)"
    ).fetchall()
    if not folded_ns:
        return []
    notes = [
        f"these figures leave out {format_duration(folded_ns)} of the GPUs' "
        f"{format_duration(whole_ns + folded_ns)}, in which executions were folded, {WHY_FOLDED}. "
        f"The work in that time sums to {work_ns / folded_ns:.0%} of it. For a timeline with "
        "nothing missing, keep the spool emptied, and run `gputrail capture --kernel` or raise "
        "GPUTRAIL_EVENT_BUDGET."
    ]
    steps = totals if by_step else selected_rows(store, "gpu_steps", selection)
    [(count, cut)] = steps.aggregate(
        "count(step), count(step) FILTER (lead_in_ns IS NULL)"
    ).fetchall()
    if cut:
        notes.append(
            f"{cut:,} of the {count:,} whole steps follow a folded one, so the gap before them is "
            "not known. If the GPU waits between steps, it is more idle than this says."
        )
    return notes


def _why_no_work(store: Store, selection: Selection) -> str:
    reasons = store.rows(
        f"""
        SELECT sources_off->>'cupti' FROM _processes
        SEMI JOIN {filters.selected_processes(selection)} USING (process)
        ORDER BY last_seen_ns DESC LIMIT 1
        """
    )
    if reasons and reasons[0][0]:
        return f"CUPTI was off in the latest process: {ascii(reasons[0][0])[1:-1]}"
    return what_there_is(store, selection)
