"""The summary of a capture: where its steps' time went, its top nodes and its functions."""

import json
from typing import TextIO

import duckdb

from gputrail.schemas.models.reports import CaptureRows, Format, Selection
from gputrail.sinks.query.connection import scratch
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports import capture_stacks as stacks
from gputrail.sinks.reports.capture_processes import BY_WORKER, MAX_LISTED
from gputrail.sinks.reports.caveats import (
    EFFECT_OF_GRAPHS_ON_BUSY_TIME,
    WHY_FOLDED,
    graph_note,
    loss_caveats,
    ration_caveats,
)
from gputrail.sinks.reports.columns import NODE_NAME, Column, show, tail_of
from gputrail.sinks.reports.render import format_bytes, format_duration
from gputrail.sinks.reports.steps import PHASES

_RANGES_OF_A_STEP = 3
_PHASES_OF_A_WORKER = 4
_SHARES = (*PHASES, "other")

_LOCATION_TABLES = {
    "Wall time of the stepping thread": "NOT only_overdue",
    "Where the stepping thread was while steps were overdue": "only_overdue",
}

_ROWS = {
    CaptureRows.NODES: """
        SELECT
            kind, name,
            count(*) AS execution_count,
            _total(duration_ns) AS total_time_ns,
            _total(self_ns) AS self_time_ns,
            total_time_ns // execution_count AS avg_time_ns,
            max(duration_ns) AS max_time_ns,
            _total(if(kind = 'range', bytes, NULL)) AS memory_allocated,
            sum(flops) AS flops
        FROM capture_spans($id::VARCHAR)
        WHERE duration_ns IS NOT NULL AND unfinished IS NOT TRUE
        GROUP BY kind, name
        ORDER BY total_time_ns DESC, kind, name
    """,
    CaptureRows.STEPS: f"""
        FROM capture_steps_of($id::VARCHAR) ORDER BY {BY_WORKER}, start_ns
    """,
    CaptureRows.LOCATIONS: stacks.LOCATIONS,
    CaptureRows.FUNCTIONS: stacks.FUNCTIONS,
}

# For each process, the time in each phase of the steps that began in the capture.
_PHASES = f"""
    SELECT s.process, {", ".join(f"sum({phase}_ns)::BIGINT AS {phase}_ns" for phase in _SHARES)}
    FROM _steps AS s JOIN _stepping_threads AS t ON s.process = t.process
    WHERE t.capture_id = $id::VARCHAR AND step_count > 0
      AND start_ns >= since_ns AND coalesce(start_ns < until_ns, true)
    GROUP BY s.process
"""

_FOLDED_GPU_WORK = """
    SELECT count(*) FROM captures AS c JOIN folded AS f USING (process)
    WHERE capture_id = ? AND (options->>'use_kernel_profiler') = 'false'
      AND status NOT IN ('busy', 'refused') AND _is_gpu_work(kind)
      AND f.end_ns > c.start_ns AND f.start_ns < coalesce(c.end_ns, f.end_ns)
"""

_WHOLE_GRAPH = "SELECT 1 FROM capture_spans(?::VARCHAR) WHERE _is_whole_graph(kind, name) LIMIT 1"


def print_rows(
    store: Store, capture_id: str, which: CaptureRows, limit: int | None, form: Format, out: TextIO
) -> None:
    """Print one part of the summary alone."""
    rows = _rows(store, capture_id, which)
    rows = rows.limit(limit) if limit else rows
    show(rows, _COLUMNS[which](rows), out, form)


def print_findings(store: Store, capture_id: str, limit: int, out: TextIO) -> None:
    """Print a table for each part of the summary that the capture has data for."""

    def part(title: str, rows: duckdb.DuckDBPyRelation, columns: list[Column]) -> None:
        if len(rows):
            out.write(f"\n{title}\n")
            show(rows, columns, out)

    locations = _rows(store, capture_id, CaptureRows.LOCATIONS)
    for title, which in _LOCATION_TABLES.items():
        longest = stacks.longest_of_each_process(locations.filter(which), limit)
        part(title, longest, _location_columns(longest))
    if _wants_steps(store, capture_id):
        steps = _steps(store, capture_id, detailed=[])
        _print_workers(steps, _fetch(store, _PHASES, capture_id), out)
        order = f"seen_ns DESC NULLS LAST, {BY_WORKER}, start_ns"
        if numbers := [n for (n,) in steps.order(order).limit(limit).project("step").fetchall()]:
            slowest = _steps(store, capture_id, numbers).order(order).limit(limit)
            columns = _step_columns(steps)
            if len(locations):
                slowest = stacks.with_holders(store, capture_id, slowest).order(order)
                columns += _holder_columns(slowest)
            part("Slowest steps", slowest, columns)
    nodes = _rows(store, capture_id, CaptureRows.NODES).limit(limit)
    part("Top nodes", nodes, _node_columns(nodes))
    functions = _rows(store, capture_id, CaptureRows.FUNCTIONS)
    hottest = functions.filter("self_samples + self_waiting_samples > 0").limit(limit)
    part("Hottest functions", hottest, stacks.function_columns(hottest))
    if len(hottest):
        others = _fetch(store, stacks.BUSY_OTHER_THREADS, capture_id)
        part("Busiest other threads", others, stacks.OTHER_THREAD_COLUMNS)


def capture_caveats(store: Store, capture_id: str) -> list[str]:
    """Return notes on what the summary's figures lack."""
    services = store.rows(
        """SELECT service, min(start_ns), max(coalesce(end_ns, start_ns)) FROM captures
           WHERE capture_id = ? GROUP BY service ORDER BY service""",
        [capture_id],
    )
    effect = "if it was during the capture, these figures are too low"
    notes = []
    for service, since_ns, until_ns in services:
        selection = Selection(service or "", since_ns=since_ns, until_ns=until_ns + 1)
        notes += loss_caveats(store, selection, effect)
        notes += ration_caveats(store, selection, "the capture may lack samples and allocations")
    [(folded,)] = store.rows(_FOLDED_GPU_WORK, [capture_id])
    if folded:
        notes.append(
            f"GPU work was folded, {WHY_FOLDED}, and is not in these figures. "
            "--kernel keeps all of it, as long as the spool has room."
        )
    if store.rows(_WHOLE_GRAPH, [capture_id]):
        notes.append(graph_note(EFFECT_OF_GRAPHS_ON_BUSY_TIME))
    return notes


def _rows(store: Store, capture_id: str, which: CaptureRows) -> duckdb.DuckDBPyRelation:
    return _fetch(store, _ROWS[which], capture_id)


def _fetch(store: Store, query: str, capture_id: str) -> duckdb.DuckDBPyRelation:
    return scratch().from_arrow(store.sql(query, {"id": capture_id}).to_arrow_table())


def _steps(store: Store, capture_id: str, detailed: list[int]) -> duckdb.DuckDBPyRelation:
    """The capture's steps. Only those whose numbers are in `detailed` have their ranges."""
    rows = store.sql("FROM _capture_steps(?::VARCHAR, ?::BIGINT[])", [capture_id, detailed])
    return scratch().from_arrow(rows.to_arrow_table())


def _wants_steps(store: Store, capture_id: str) -> bool:
    """Whether the step profiler was on. Only a request can leave it off."""
    [(wanted,)] = store.rows(
        """SELECT bool_or(mechanism != 'request'
                          OR (TRY_CAST(options AS JSON)->>'use_step_profiler') = 'true')
           FROM captures WHERE capture_id = ?""",
        [capture_id],
    )
    return bool(wanted)


def _print_workers(
    steps: duckdb.DuckDBPyRelation, phases: duckdb.DuckDBPyRelation, out: TextIO
) -> None:
    workers = steps.aggregate(
        """process, rank, host, pid, count(step_ns) AS whole, count(*) - count(step_ns) AS partial,
           quantile_disc(step_ns, 0.5) AS median_ns, max(step_ns) AS max_ns,
           sum(gpu_busy_ns) / sum(gpu_busy_ns + gpu_idle_ns) AS busy""",
        "process, rank, host, pid",
    ).join(phases, "process", how="left")
    if not (total := len(workers)):
        return
    columns = [
        *_worker_columns(steps),
        Column("whole", "whole", "{:,}".format),
        Column("partial", "partial", "{:,}".format),
        Column("median", "median_ns", format_duration),
        Column("max", "max_ns", format_duration),
    ]
    if _has(workers, "busy"):
        columns.append(Column("GPU busy", "busy", stacks.percent))
    if _has(workers, f"nullif(greatest({', '.join(f'{phase}_ns' for phase in PHASES)}), 0)"):
        times = ", ".join(f"{phase}_ns" for phase in _SHARES)
        columns.append(Column("phases", f"[{times}]", _format_phases))
    out.write("\nSteps\n" if total <= MAX_LISTED else f"\nSteps of the {MAX_LISTED} slowest\n")
    slowest = workers.order("median_ns DESC NULLS LAST").limit(MAX_LISTED)
    show(slowest.order(BY_WORKER), columns, out)


def _has(rows: duckdb.DuckDBPyRelation, column: str) -> bool:
    return len(rows.filter(f"{column} IS NOT NULL")) > 0


def _format_phases(times: str) -> str:
    times_ns = [time_ns or 0 for time_ns in json.loads(times)]
    longest = sorted(zip(times_ns, _SHARES, strict=True), reverse=True)[:_PHASES_OF_A_WORKER]
    return ", ".join(f"{phase} {ns / sum(times_ns):.0%}" for ns, phase in longest if ns > 0)


def _worker_columns(steps: duckdb.DuckDBPyRelation) -> list[Column]:
    [(ranks, processes)] = steps.aggregate(
        "count(DISTINCT rank), count(DISTINCT process)"
    ).fetchall()
    names = ["rank"] if ranks else []
    if ranks != processes:
        names += ["host", "pid"]
    return [Column(name, name) for name in names]


def _node_columns(nodes: duckdb.DuckDBPyRelation) -> list[Column]:
    columns = [
        Column("kind", "kind"),
        NODE_NAME,
        Column("count", "execution_count", "{:,}".format),
        *(Column(n, f"{n}_time_ns", format_duration) for n in ("total", "self", "avg", "max")),
    ]
    if _has(nodes, "nullif(memory_allocated, 0)"):
        columns.append(Column("memory", "memory_allocated", format_bytes))
    return columns


def _step_columns(steps: duckdb.DuckDBPyRelation) -> list[Column]:
    def format_ranges(text: str) -> str:
        parts = sorted(json.loads(text), key=lambda part: -part[1])[:_RANGES_OF_A_STEP]
        return ", ".join(f"{name} {format_duration(ns)}" for name, ns in parts if ns > 0)

    columns = [
        *_worker_columns(steps),
        Column("step", "step"),
        Column("time", "seen_ns", format_duration),
        Column("seen", "if(whole, 'whole', 'partial')"),
    ]
    if _has(steps, "gpu_busy_ns"):
        figures = {"GPU busy": "busy", "idle": "idle", "exposed comm": "exposed_comm"}
        if _has(steps, "nullif(gpu_graph_ns, 0)"):
            figures["in graphs"] = "graph"
        columns += [Column(h, f"gpu_{name}_ns", format_duration) for h, name in figures.items()]
    pair = f"json_array({tail_of('r.path')}, r.self_ns)"
    most = f"list_transform(ranges[:{_RANGES_OF_A_STEP}], lambda r: {pair})"
    in_ranges = "coalesce(list_sum(list_transform(ranges, lambda r: r.self_ns)), 0)"
    between = f"json_array('(between ranges)', coalesce(step_ns - {in_ranges}, 0)::BIGINT)"
    return [*columns, Column("most self time", f"list_append({most}, {between})", format_ranges)]


def _holder_columns(steps: duckdb.DuckDBPyRelation) -> list[Column]:
    if not _has(steps, "location"):
        return []
    return [Column("held by", stacks.SHORT_LOCATION), Column("for", "location_ns", format_duration)]


def _location_columns(locations: duckdb.DuckDBPyRelation) -> list[Column]:
    columns = [*_worker_columns(locations), *stacks.location_columns()]
    has_states = _has(locations, "waiting_ns")
    return [column for column in columns if has_states or column.heading != "waiting"]


_COLUMNS = {
    CaptureRows.NODES: _node_columns,
    CaptureRows.STEPS: _step_columns,
    CaptureRows.LOCATIONS: _location_columns,
    CaptureRows.FUNCTIONS: stacks.function_columns,
}
