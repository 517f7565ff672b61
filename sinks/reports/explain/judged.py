"""The steps of a run that are judged, and each process's totals over them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from gputrail.schemas.models.reports import Selection
from gputrail.schemas.store.rows import PHASES_WITH_WAITS
from gputrail.sinks.query import filters
from gputrail.sinks.query.filters import literal
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.steps import PHASES, start_of_latest

# The phases in which a model does its work. They are never a finding for their size.
WORK = ("forward", "backward", "optimizer")
PARTS = (*PHASES, "other")

# Warm-up is this many steps, or in a short recording a fifth of them.
MAX_WARM_UP_STEPS = 10
MAX_ROWS = 500_000  # of all processes together; the latest are judged
MIN_STEPS = 5  # fewer cannot be told from warm-up

# A part of a step is late if it takes this much of a usual step longer than is usual for it. For
# the model's own work, which varies with the batch, it takes more.
_LATE_OUTSIDE_PHASES, LATE_IN_WORK = 0.5, 2.0
_MIN_LATE_NS = 2_000_000


@dataclass(frozen=True)
class Process:
    id: str
    rank: int | None
    is_import: bool
    has_records: bool
    from_ns: int  # the first judged row's start
    until_ns: int  # the last one's end
    count: int  # of steps; 0 if its rows are windows
    warm_up_count: int
    total_ns: int
    usual_ns: int
    median_ns: int
    slowest_ns: int
    phased_ns: int  # the time of the rows whose phases are known
    traced_ns: int  # and of those whose GPU work is
    traced_count: int  # the steps or windows in those
    part_ns: dict[str, int]  # by PARTS, without the waits for other ranks, as are those below
    edge_ns: dict[str, int]  # in the first row and the last
    worst_ns: dict[str, int]  # the most in any one step
    heavy_steps: dict[str, int]  # in how many steps it has over a twentieth of the time
    late_ns: dict[str, int]  # the extra time of late steps, by WORK and `other`
    late_steps: dict[str, int]
    wait_ns: int  # for other ranks, on the host
    run_queue_ns: int
    throttled_ns: int
    cpu_ns: int

    @property
    def names_its_work(self) -> bool:
        return any(self.part_ns[phase] for phase in WORK)


@dataclass(frozen=True)
class Judged:
    """The store is narrowed to the run. `rows` is a query for the judged rows of `steps`."""

    store: Store
    selection: Selection
    rows: str
    processes: list[Process]
    too_short: list[Process]  # those with too few steps to be judged
    most_steps: int  # that any process has, with its warm-up
    is_cut: bool  # whether earlier rows were left out, to keep within MAX_ROWS

    @property
    def times(self) -> str:
        """A table, `j`, of when each process's judged rows begin and end."""
        rows = (f"({literal(p.id)}, {p.from_ns}, {p.until_ns})" for p in self.processes)
        return f"(VALUES {', '.join(rows)}) AS j(process, from_ns, until_ns)"

    def fetch(self, query: str) -> list[dict[str, Any]]:
        found = self.store.sql(query)
        return [dict(zip(found.columns, row, strict=True)) for row in found.fetchall()]

    def steps_sql(self, process: Process, columns: str, order: str) -> str:
        """A query for a user, on the whole store: the process's judged steps."""
        return (
            f"select step, duration_ns, {columns} from steps where {is_of(process)} "
            f"and start_ns between {process.from_ns} and {process.until_ns} "
            f"order by {order} desc limit 20"
        )


def is_of(process: Process) -> str:
    return f"process = {literal(process.id)}"


@contextmanager
def judging(store: Store, selection: Selection) -> Iterator[Judged]:
    """Choose the rows, and add them up. If any process has steps, no windows are judged."""
    cut_ns = start_of_latest(store, selection, MAX_ROWS + 1)
    latest = replace(selection, since_ns=cut_ns or selection.since_ns)
    rows = f"FROM {filters.view_where('steps', latest)}"
    with ExitStack() as tables:
        with store.spilling_early():
            tables.enter_context(store.computed("_chosen_steps", rows))
            judged = _judge(Judged(store, latest, "", [], [], 0, cut_ns is not None))
        yield judged


def _judge(judged: Judged) -> Judged:
    starts = judged.store.rows(_starts(judged.selection.since_ns or 0))
    most_steps = max((steps for *_, steps in starts), default=0)
    judged = replace(judged, most_steps=most_steps)
    chosen = [
        f"({literal(process)}, {from_ns:d}::BIGINT, {warm_up_count:d}, {is_import}, {steps > 0})"
        for process, from_ns, warm_up_count, is_import, steps in starts
        if from_ns is not None and (steps > 0 or most_steps == 0)
    ]
    if not chosen:
        return judged
    rows = f"""
        FROM _chosen_steps
        JOIN (VALUES {", ".join(chosen)})
            AS c(process, from_ns, warm_up_count, is_import, has_steps) USING (process)
        WHERE start_ns >= from_ns AND (step IS NOT NULL) = has_steps AND duration_ns > 0"""
    processes = [Process(**row) for row in judged.fetch(_totals(rows))]
    enough = [p for p in processes if p.is_import or p.count >= MIN_STEPS or not most_steps]
    too_short = [p for p in processes if p.count < MIN_STEPS and p not in enough]
    return replace(judged, rows=rows, processes=enough, too_short=too_short)


def _starts(since_ns: int) -> str:
    """For each process, when its warm-up ended. A profiler leaves that out, unless it has step 0.

    With no steps, the warm-up is the first window with any work, if two more follow it.
    """
    return f"""
        WITH lives AS (
            SELECT
                process,
                process IN (SELECT process FROM _processes WHERE ended = 'imported') AS is_import,
                coalesce(sum(step_count), 0)::BIGINT AS step_total,
                min({{'start_ns': start_ns, 'step': step, 'steps': step_count}},
                    {MAX_WARM_UP_STEPS + 1}) FILTER (step IS NOT NULL) AS first_rows,
                min(start_ns, 3) FILTER (gpu_busy_ns > 0 OR forward_ns > 0) AS working_ns,
                min(start_ns, 2) AS any_ns
            FROM _chosen_steps
            GROUP BY process
        ), earlier AS (
            SELECT process, sum(step_count) AS steps_before FROM _steps_ended_before({since_ns})
            GROUP BY process
        ), planned AS (
            SELECT *, CASE
                WHEN step_total = 0 THEN 0
                WHEN is_import THEN (first_rows[1].step = 0 AND step_total > 1)::INTEGER
                ELSE len(list_filter(first_rows, lambda _, i:
                    list_sum(list_transform(first_rows[:i], lambda r: r.steps))
                        + coalesce(steps_before, 0)
                        <= least({MAX_WARM_UP_STEPS}, greatest(step_total // 5, 1))))
            END AS skipped
            FROM lives LEFT JOIN earlier USING (process)
        )
        SELECT
            process,
            CASE
                WHEN step_total > 0 THEN first_rows[skipped + 1].start_ns
                WHEN is_import THEN working_ns[1]
                WHEN count(working_ns) OVER () > 0 THEN working_ns[if(len(working_ns) = 3, 2, 1)]
                ELSE any_ns[2]
            END,
            coalesce(list_sum(list_transform(first_rows[:skipped], lambda r: r.steps)), 0),
            is_import, step_total
        FROM planned"""


def _each(parts: tuple[str, ...], expression: str) -> str:
    """A struct of the expression for each part, in which `#` stands for the part's name."""
    fields = (f"'{part}': coalesce({expression.replace('#', part)}, 0)::BIGINT" for part in parts)
    return f"{{{', '.join(fields)}}}"


def _totals(rows: str) -> str:
    lateness = (*WORK, "other")
    # A larger batch makes forward and backward both longer, and a stall only one part.
    forward, backward = (f"{part}_ns / nullif(usual.{part}, 0)" for part in WORK[:2])
    extra = {
        "forward": f"forward_ns - usual.forward * greatest(n, {backward})",
        "backward": f"backward_ns - usual.backward * greatest(n, {forward})",
        "optimizer": "optimizer_ns - usual.optimizer * n",
        "other": f"other_ns - usual.other * greatest(n, least({forward}, {backward}))",
    }
    usual = _each((*lateness, "duration"), "quantile_disc(#_ns // n, 0.25)")
    late = ", ".join(
        f"""if({extra[part]} > n * greatest({_MIN_LATE_NS}, usual.duration
               * {LATE_IN_WORK if part in WORK else _LATE_OUTSIDE_PHASES}), {extra[part]}, NULL)
            AS late_{part}"""
        for part in lateness
    )
    waits = {phase: f"coalesce({phase}_wait_ns, 0)" for phase in PHASES_WITH_WAITS}
    waits["other"] = f"(coalesce(host_wait_ns, 0) - {' - '.join(waits.values())})"
    own = ", ".join(f"{part}_ns - {wait} AS {part}_ns" for part, wait in waits.items())
    return f"""
        WITH judged AS MATERIALIZED (
            SELECT * REPLACE ({own}), greatest(step_count, 1) AS n {rows}
        ), usuals AS (
            -- The lower quartile is still a usual step where every second one stalls.
            SELECT process, {usual} AS usual
            FROM judged GROUP BY process
        )
        SELECT
            process AS id, max(rank) AS rank, is_import, warm_up_count,
            process IN (FROM _processes_with_records()) AS has_records,
            min(start_ns) AS from_ns, max(start_ns + duration_ns) AS until_ns,
            sum(step_count) AS count,
            sum(duration_ns) AS total_ns,
            any_value(usual.duration) AS usual_ns,
            quantile_disc(duration_ns // n, 0.5) AS median_ns,
            max(coalesce(max_duration_ns, duration_ns // n)) AS slowest_ns,
            sum(if(other_ns IS NULL, 0, duration_ns)) AS phased_ns,
            sum(if(gpu_busy_ns IS NULL, 0, duration_ns)) AS traced_ns,
            sum(if(gpu_busy_ns IS NULL, 0, n)) AS traced_count,
            {_each(PARTS, "sum(#_ns)")} AS part_ns,
            {_each(PARTS, "arg_min(#_ns, start_ns) + arg_max(#_ns, start_ns)")} AS edge_ns,
            {_each(PARTS, "max(#_ns // n)")} AS worst_ns,
            {_each(PARTS, "sum(n) FILTER (#_ns > duration_ns / 20)")} AS heavy_steps,
            {_each(lateness, "sum(late_#)")} AS late_ns,
            {_each(lateness, "sum(n) FILTER (late_# > 0)")} AS late_steps,
            coalesce(sum(host_wait_ns), 0) AS wait_ns,
            coalesce(sum(run_queue_ns), 0) AS run_queue_ns,
            coalesce(sum(throttled_ns), 0) AS throttled_ns,
            coalesce(sum(cpu_ns), 0) AS cpu_ns
        FROM (SELECT *, {late} FROM judged JOIN usuals USING (process))
        GROUP BY process, is_import, warm_up_count
        ORDER BY rank, from_ns, id"""
