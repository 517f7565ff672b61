"""Reads the ledger, the reports of stalls and the last collectives of processes that have ended."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import duckdb

from gputrail.sinks.query.filters import literal
from gputrail.sinks.query.hangs import endings
from gputrail.sinks.query.hangs.ranks import Collective, Process, Rank, Stall, Thread
from gputrail.sinks.query.hangs.waits import is_in_a_wait

Sql = Callable[[str], duckdb.DuckDBPyRelation]

# The operations whose whole tensor must be of one size on all ranks. In others, such as all_to_all,
# it may differ by design.
_SAME_SIZE = {
    *("all_reduce", "allreduce_coalesced", "broadcast", "reduce", "_all_gather_base"),
    *("all_gather_into_tensor", "_reduce_scatter_base", "reduce_scatter_tensor"),
    *("all_gather", "reduce_scatter"),
}
# How many of an ended process's last collectives are read, and from how long before its end.
_LAST_COLLECTIVES = 64
_LAST_NS = 60_000_000_000

_STALLS = """
    WITH reports AS (
        SELECT process, start_ns, last_ns, unnest(json_transform(
            attributes, '{"state": "VARCHAR", "step": "BIGINT", "is_progressing": "BOOLEAN"}'
        ))
        FROM _stalls WHERE process IS NOT NULL
    )
    SELECT
        process, start_ns, min(last_ns),
        max(last_ns) FILTER (state != 'resumed') AS reported_ns,
        coalesce(max(last_ns) FILTER (state != 'resumed' AND is_progressing), start_ns),
        if(arg_max(state, last_ns) = 'resumed', max(last_ns),
           lead(start_ns) OVER (PARTITION BY process ORDER BY max(last_ns))),
        min(step)
    FROM reports GROUP BY process, start_ns
    QUALIFY reported_ns IS NOT NULL ORDER BY reported_ns"""

# The processes of each run in which one has stalled, or a rank has ended badly.
_PROCESSES = """
    WITH activity AS (
        SELECT
            process,
            coalesce(bool_or(len(steps) > 0), false) OR process IN (SELECT process FROM _stalls)
                OR process IN (SELECT DISTINCT process FROM _step_minutes WHERE step IS NOT NULL)
                AS has_steps,
            coalesce(bool_or(list_contains(sources, 'collectives')), false) AS has_collectives
        FROM _batches GROUP BY process
    )
    SELECT
        process, run, rank, host, coalesce(first_ns, 0), coalesce(last_ns, 0),
        coalesce(last_arrived_ns, 0), state, exit_code, exception, has_steps, has_collectives,
        is_launcher, was_terminated, launch, pid, child_exits
    FROM _run_members JOIN activity USING (process)
    QUALIFY bool_or(
        process IN (SELECT process FROM _stalls)
        OR rank IS NOT NULL AND (has_collectives OR has_steps)
           AND (state IN ('recovered', 'lost') OR exit_code != 0 OR exception IS NOT NULL)
    ) OVER (PARTITION BY run)"""

_IDENTITY = """
    attributes->>'/collective.group', TRY_CAST(attributes->>'/collective.sequence' AS BIGINT),
    TRY_CAST(attributes->>'/collective.peer' AS BIGINT),
    TRY_CAST(attributes->>'/collective.bytes' AS BIGINT)"""

_OPEN_RANGES = f"""
    SELECT process, name, start_ns, {_IDENTITY}
    FROM (
        SELECT
            process, _path_parts(entry->>'name')[-1] AS name, entry->'attributes' AS attributes,
            TRY_CAST(entry->>'time_ns' AS BIGINT) AS start_ns
        FROM (
            SELECT process, unnest(open_ranges->'$[*]') AS entry
            FROM _processes WHERE process IN {{}}
        )
    )
    WHERE start_ns IS NOT NULL AND name IS NOT NULL
      AND (name = 'rank_wait' OR (attributes->>'/collective.group') IS NOT NULL)"""

_REPORT = {
    "state": "VARCHAR",
    "step": "BIGINT",
    "phase": "VARCHAR",
    "is_progressing": "BOOLEAN",
    "cpu_share": "DOUBLE",
    "package_folders": ["VARCHAR"],
    "threads": [
        {"name": "VARCHAR", "is_stepping": "BOOLEAN", "holds_gil": "BOOLEAN"}
        | {"functions": ["VARCHAR"], "files": ["VARCHAR"], "lines": ["BIGINT"]}
    ],
    # A group's ranks stay text, as a thousand ranks each list the same thousand numbers.
    "groups": [{"name": "VARCHAR", "ranks": "VARCHAR", "last_sequence": "BIGINT"}],
    "collectives": [
        {"group": "VARCHAR", "sequence": "BIGINT", "operation": "VARCHAR", "peer": "BIGINT"}
        | {"input_sizes": [["BIGINT"]], "dtypes": ["VARCHAR"], "created_ns": "BIGINT"}
        | {"output_sizes": [["BIGINT"]], "is_pending": "BOOLEAN", "backend": "VARCHAR"}
    ],
}


class _Span(NamedTuple):
    """A collective's range."""

    name: str  # such as `gloo:all_reduce`
    start_ns: int
    is_pending: bool
    group: str
    sequence: int | None
    peer: int | None
    size_bytes: int | None
    failed_ns: int | None = None

    def collective(self) -> Collective:
        operation = self.name.rpartition(":")[2]
        is_comparable = self.size_bytes is not None and operation in _SAME_SIZE
        size = f"{self.size_bytes:,} bytes" if is_comparable else None
        return Collective(
            self.group,
            self.sequence,
            operation,
            self.peer,
            size,
            self.start_ns,
            self.is_pending,
            is_span=True,
            is_on_host=self.name.startswith("gloo:"),
        )


def read_stalls(sql: Sql) -> dict[str, list[Stall]]:
    """Each process's stalls, the oldest first."""
    stalls = defaultdict(list)
    for process, *fields in sql(_STALLS).fetchall():
        stalls[process].append(Stall(*fields))
    return stalls


def read_runs(sql: Sql) -> dict[str, list[Process]]:
    """The processes of each run that may have had a hang, each with its exit code if any saw it."""
    runs = defaultdict(list)
    for row in sql(_PROCESSES).fetchall():
        runs[row[1]].append(row)
    return {run: _with_exit_codes(rows) for run, rows in runs.items()}


def _with_exit_codes(rows: list[tuple[Any, ...]]) -> list[Process]:
    """A signal is seen only by a parent: torchrun, or a `gputrail run` that has just one rank."""
    by_pid: dict[tuple[str | None, str], int] = {}
    launches: defaultdict[str, list[Process]] = defaultdict(list)
    pids = {}
    for *fields, launch, pid, child_exits in rows:
        process = Process(*fields)
        launches[launch].append(process)
        pids[process.id] = str(pid)
        for child, _, code in (each.partition("=") for each in (child_exits or "").split(",")):
            if code.removeprefix("-").isdecimal():
                by_pid[process.host, child] = int(code[:9])
    processes = []
    for launched in launches.values():
        codes = [each.exit_code for each in launched if each.is_launcher]
        is_one_rank = sum(each.is_rank for each in launched) == 1
        for each in launched:
            if each.is_rank and each.has_ended and each.exit_code is None:
                seen = codes[0] if codes and is_one_rank else None
                each = replace(each, exit_code=by_pid.get((each.host, pids[each.id]), seen))
            processes.append(each)
    return processes


def _listed(values: Iterable[str]) -> str:
    return f"(SELECT unnest([{', '.join(map(literal, values))}]::VARCHAR[]))"


def add_reports(sql: Sql, ranks: Iterable[Rank]) -> None:
    """Fills in each rank that has a stall from that stall's latest report."""
    wanted = {f"{r.process.id} {r.stall.reported_ns}": r for r in ranks if r.stall}
    if not wanted:
        return
    times = [rank.stall.reported_ns for rank in wanted.values() if rank.stall]
    for key, report in sql(
        f"""SELECT process || ' ' || last_ns AS key,
                   json_transform(attributes, {literal(json.dumps(_REPORT))})
            FROM _stalls
            WHERE last_ns BETWEEN {min(times)} AND {max(times)} AND key IN {_listed(wanted)}"""
    ).fetchall():
        if report["state"] != "resumed":
            _add_report(wanted[key], report)


def _add_report(rank: Rank, report: dict[str, Any]) -> None:
    rank.is_stopped = report["state"] == "stopped"
    rank.is_progressing = bool(report["is_progressing"])
    rank.step, rank.phase, rank.cpu_share = report["step"], report["phase"], report["cpu_share"]
    rank.package_folders = list(filter(None, report["package_folders"] or ()))
    for each in filter(None, report["threads"] or ()):
        files = [file or "" for file in each["files"] or ()]
        thread = Thread(each["name"] or "", each["functions"] or [], files, each["lines"] or [])
        if each["is_stepping"]:
            rank.thread = thread
        if each["holds_gil"]:
            rank.gil_holder = thread
    for group in filter(None, report["groups"] or ()):
        _add_group(rank, group["name"], group["ranks"])
        if group["last_sequence"] is not None:
            rank.last_sequences[group["name"]] = group["last_sequence"]
    if report["collectives"] is not None:
        _add_collectives(rank, map(_reported_collective, filter(None, report["collectives"])))


def _reported_collective(each: dict[str, Any]) -> Collective:
    operation, size = each["operation"] or "collective", None
    shapes = each["output_sizes" if operation == "all_gather" else "input_sizes"]
    if operation in _SAME_SIZE and shapes:
        count = sum(math.prod(n or 0 for n in shape or ()) for shape in shapes)
        size = f"{count:,} {next(filter(None, each['dtypes'] or ()), 'elements')}"
    group, created_ns = each["group"] or "", each["created_ns"] or 0
    return Collective(
        group,
        each["sequence"],
        operation,
        each["peer"],
        size,
        created_ns,
        bool(each["is_pending"]),
        is_on_host=each["backend"] == "gloo",
    )


def _add_group(rank: Rank, name: str, ranks: str | None) -> None:
    if members := _numbers(ranks or ""):
        rank.groups[name] = members


@lru_cache(maxsize=256)
def _numbers(text: str) -> tuple[int, ...]:
    parts = (part.strip() for part in text.strip("[]").split(","))
    return tuple(int(part) for part in parts if part.isdecimal() and len(part) < 10)


def _add_collectives(rank: Rank, collectives: Iterable[Collective]) -> None:
    rank.collectives = sorted(collectives, key=lambda each: (each.created_ns, each.sequence or 0))
    rank.pending = [each for each in rank.collectives if each.is_pending]
    for each in rank.collectives:
        if each.sequence is not None and not each.is_p2p:
            known = rank.last_sequences.get(each.group, each.sequence)
            rank.last_sequences[each.group] = max(known, each.sequence)


def add_open_waits(sql: Sql, ranks: Iterable[Rank]) -> None:
    """Flight Recorder lacks gloo's sends and receives, and may be unreadable. A live rank's open
    ranges show whether it waits, and in what."""
    wanted = {
        rank.process.id: rank
        for rank in ranks
        if rank.stall and rank.stall.resumed_ns is None and rank.process.state is None
    }
    if not wanted:
        return
    calls = defaultdict(list)
    for process, name, start_ns, *identity in sql(_OPEN_RANGES.format(_listed(wanted))).fetchall():
        rank = wanted[process]
        if rank.is_stopped or not rank.stall or start_ns > rank.stall.reported_ns:
            continue
        if name == "rank_wait":
            rank.has_open_wait = True
        else:
            calls[process].append(_Span(name, start_ns, True, *identity))
    # A call's range stays open until the program asks for its result, so only a wait proves it.
    for process, spans in calls.items():
        rank = wanted[process]
        if rank.has_open_wait:
            found = map(_Span.collective, spans)
            lacking = [each for each in found if each.is_p2p or rank.collectives is None]
            _add_collectives(rank, [*(rank.collectives or ()), *lacking])


def add_last_spans(sql: Sql, ranks: Iterable[Rank]) -> None:
    """For the ranks of jobs in which one has ended. Flight Recorder does not tell a collective
    that failed from one that finished, and a rank that never stalled has no report at all."""
    wanted = {rank.process.id: rank for rank in ranks}
    if not wanted:
        return
    spans, groups = defaultdict(list), {}
    for process, members, *fields in sql(_last_spans_query(wanted)).fetchall():
        spans[process].append(span := _Span(*fields))
        groups[process, span.group] = members or ""
    if groups:
        listed = _listed(set(groups.values()))
        expanded = f"SELECT runs, _ranks_in_runs(runs)::VARCHAR FROM {listed} AS listed (runs)"
        members_of = dict(sql(expanded).fetchall())
        for (process, group), members in groups.items():
            _add_group(wanted[process], group, members_of.get(members))
    for process, own in spans.items():
        _add_spans(wanted[process], own)
    unreported = [process for process, rank in wanted.items() if rank.step is None]
    for process, step in sql(
        f"""SELECT process, arg_max(coalesce(last_step, step) + least(step_count, 1), start_ns)
            FROM _steps WHERE process IN {_listed(unreported)} AND duration_ns IS NOT NULL
            GROUP BY process"""
    ).fetchall():
        wanted[process].step = step


def _add_spans(rank: Rank, spans: list[_Span]) -> None:
    # A failure after which a collective succeeded was dealt with.
    succeeded_ns = max((span.start_ns for span in spans if not span.is_pending), default=0)
    spans = [span for span in spans if span.failed_ns is None or span.failed_ns > succeeded_ns]
    failures = [span.failed_ns for span in spans if span.failed_ns is not None]
    rank.has_failed_collective = bool(failures)
    rank.ended_in_a_collective = any(span.is_pending for span in spans)
    if rank.stall and failures and min(failures) <= rank.stall.reported_ns:
        rank.stall = None  # It was only slow to exit, or it caught the error.
    # A report that shows a rank in its own code stands, though the rank woke and failed later.
    lacks_its_wait = is_in_a_wait(rank) and not rank.pending and rank.ended_in_a_collective
    if rank.stall is None or lacks_its_wait or endings.has_exited(rank.process):
        _add_collectives(rank, map(_Span.collective, spans))


def _last_spans_query(ranks: Mapping[str, Rank]) -> str:
    """The view `collectives` would read and match every run's. Only the last few are needed."""
    since = {
        process: (rank.stall.start_ns if rank.stall else rank.process.last_ns) - _LAST_NS
        for process, rank in ranks.items()
    }
    listed = ", ".join(f"({literal(process)}, {since_ns})" for process, since_ns in since.items())
    return f"""
        WITH latest AS (
            SELECT
                process, name, start_ns, duration_ns, unfinished, status = 'error' AS failed,
                attributes
            FROM _spans JOIN (VALUES {listed}) AS wanted (process, since_ns) USING (process)
            WHERE kind = 'range' AND (start_ns + duration_ns >= since_ns OR unfinished)
              AND start_ns BETWEEN {min(rank.process.first_ns for rank in ranks.values())}
                               AND {max(rank.process.last_ns for rank in ranks.values())}
              AND duration_ns IS NOT NULL AND contains(name, ':')
              AND contains(attributes, '"collective.group"')
            QUALIFY unfinished
                 OR row_number() OVER (PARTITION BY process ORDER BY start_ns DESC)
                    <= {_LAST_COLLECTIVES}
        )
        SELECT
            process, attributes->>'/collective.ranks', name, start_ns,
            coalesce(unfinished OR failed, false), {_IDENTITY},
            if(failed, start_ns + duration_ns, NULL)
        FROM latest WHERE (attributes->>'/collective.group') IS NOT NULL"""
