"""Who took part in a capture, and what each could not collect."""

import json
from collections import Counter
from typing import Any, TextIO

import duckdb
import pyarrow as pa

from gputrail.schemas.models.capture_requests import CaptureResult
from gputrail.schemas.models.reports import Format
from gputrail.sinks.query.connection import scratch
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.columns import Column, show
from gputrail.sinks.reports.render import render

_TEXT = pa.string()
_PROCESSES = pa.schema(
    [
        *((name, _TEXT) for name in ("capture_id", "process", "service", "version", "host")),
        *((name, pa.int64()) for name in ("pid", "rank")),
        *((name, _TEXT) for name in ("status", "detail", "not_collected")),
    ]
)
BY_WORKER = "rank, host, pid"
MAX_LISTED = 40
# `not_collected` is stored as sentences, so only these words of the native capture agent tell a
# process that never counts steps from one that began none during the capture.
_NO_STEPS = "counts no steps"


def answered(result: CaptureResult) -> duckdb.DuckDBPyRelation:
    """A row for each process, and for each rank that is missing."""
    rows: list[dict[str, Any]] = [
        answer.model_dump(mode="json") | {"not_collected": json.dumps(answer.not_collected)}
        for answer in result.answers
    ]
    detail = "no live process of this rank answered"
    missing = sorted(set(result.missing_ranks) - {answer.rank for answer in result.answers})
    rows += [{"rank": rank, "status": "missing", "detail": detail} for rank in missing]
    identified = [row | {"capture_id": result.capture_id} for row in rows]
    return _as_processes(pa.Table.from_pylist(identified, _PROCESSES))


def recorded(store: Store, capture_id: str) -> duckdb.DuckDBPyRelation:
    """The rows of answered(), read from the store. A topology's name their window and replica."""
    origin = "(options->>'window') || ' on ' || (options->>'replica')"
    query = f"""
        SELECT * REPLACE (nullif(concat_ws(': ', {origin}, detail), '') AS detail) FROM captures
        WHERE capture_id = ? ORDER BY {BY_WORKER}, start_ns
    """
    return _as_processes(store.sql(query, [capture_id]).select(*_PROCESSES.names).to_arrow_table())


def _as_processes(rows: pa.Table) -> duckdb.DuckDBPyRelation:
    as_json = "coalesce(TRY_CAST(not_collected AS JSON), '{}'::JSON) AS not_collected"
    return scratch().from_arrow(rows).project(f"* REPLACE ({as_json})")


def print_processes(rows: duckdb.DuckDBPyRelation, form: Format, out: TextIO) -> None:
    if form is not Format.TABLE:
        render(rows, form, out)
        return
    total = len(rows)
    columns = [Column(name, name) for name in ("service", "rank", "host", "pid", "status")]
    if len(rows.filter("detail IS NOT NULL")):
        columns.append(Column("detail", "coalesce(detail, '')"))
    listed = rows.order(f"status = 'complete', {BY_WORKER}") if total > MAX_LISTED else rows
    show(listed.limit(MAX_LISTED), columns, out)
    if total > MAX_LISTED:
        counts = rows.aggregate("status, count(*)").order("status").fetchall()
        statuses = ", ".join(f"{count:,} {status}" for status, count in counts)
        out.write(f"and {total - MAX_LISTED:,} more. In all: {statuses}.\n")
    _print_not_collected(rows, total, out)


def _print_not_collected(rows: duckdb.DuckDBPyRelation, total: int, out: TextIO) -> None:
    gaps: dict[tuple[str, str], list[str]] = {}
    objects = rows.filter("json_type(not_collected) = 'OBJECT'")
    processes = [
        (*labels, json.loads(text))
        for *labels, text in objects.project("host, rank, pid, status, not_collected").fetchall()
    ]
    in_rank = Counter(rank for _, rank, *_ in processes)
    stepless = [_NO_STEPS in str(lacks.get("step")) for *_, lacks in processes]
    stepping = {
        (host, rank)
        for (host, rank, _, status, _), has_none in zip(processes, stepless, strict=True)
        if not has_none and status in ("complete", "stopped")
    }
    for (host, rank, pid, _, lacks), has_none in zip(processes, stepless, strict=True):
        if has_none and (host, rank) in stepping:
            lacks["step"] = "only another process counts steps, as with a DataLoader's workers"
        name = f"pid {pid}" if rank is None or in_rank[rank] > 1 else f"rank {rank}"
        for profiler, why in lacks.items():
            gaps.setdefault((profiler, str(why)), []).append(name)
    if gaps:
        out.write("\nNot collected\n")
        table = [
            {"profiler": profiler, "by": _who(names, total), "why": why}
            for (profiler, why), names in sorted(gaps.items())
        ]
        render(scratch().from_arrow(pa.Table.from_pylist(table)), Format.TABLE, out)


def _who(names: list[str], total: int) -> str:
    if len(names) == total > 1:
        return "all"
    return ", ".join(names) if len(names) <= 4 else f"{len(names):,} processes"
