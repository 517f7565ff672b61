"""The `jit` report: where compile time went, why, and which steps it stalled."""

from typing import NamedTuple, TextIO

from gputrail.schemas.models.jit_vocabulary import COMPILERS
from gputrail.schemas.models.reports import Format, JitRows, Selection
from gputrail.sinks.query import filters
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.columns import (
    Column,
    process_columns,
    show,
    start_of,
    tail_of,
)
from gputrail.sinks.reports.no_match import what_is_stored
from gputrail.sinks.reports.render import format_duration, render
from gputrail.sinks.reports.view_rows import selected_rows

_OVERVIEW_ROWS = 10
_MAX_STEPS_LISTED = 4
_count = "{:,}".format


def _listed(items: str) -> str:
    shown = f"array_to_string({items}[:{_MAX_STEPS_LISTED}], ', ')"
    return (
        f"nullif({shown} || if(len({items}) > {_MAX_STEPS_LISTED}, ' ... ' || {items}[-1], ''), '')"
    )


class _Table(NamedTuple):
    title: str
    order: str
    columns: list[Column]


_COMPILER = Column("compiler", "compiler")
_FUNCTION = Column("function", start_of("function", 50))
_RECOMPILES = Column("recompiles", "recompiles", _count)
_BY_JOB = "service, version, compiler, function, location"
_BY_PROCESS = "service, version, run, rank, host, process"

_TABLES = {
    JitRows.TRACES: _Table(
        "Compilers",
        f"compile_ns DESC, {_BY_PROCESS}, compiler",
        [
            _COMPILER,
            Column("time", "compile_ns", format_duration),
            Column("functions", "function_successes || ' of ' || function_attempts"),
            Column("regions", "region_successes || ' of ' || nullif(region_attempts, 0)"),
            Column("declines", "coalesce(list_sum([d.count FOR d IN shared.declines]), 0)", _count),
            Column(
                "fallbacks", "coalesce(list_sum([f.count FOR f IN shared.fallbacks]), 0)", _count
            ),
            _RECOMPILES,
        ],
    ),
    JitRows.FUNCTIONS: _Table(
        "Functions",
        f"total_ns DESC, {_BY_JOB}",
        [
            _COMPILER,
            Column("total", "total_ns", format_duration),
            Column("own", "compile_ns", format_duration),
            Column("compiles", "compiles", _count),
            Column("declines", "declined", _count),
            Column("fallbacks", "fallbacks", _count),
            _RECOMPILES,
            _FUNCTION,
            Column("at", "parse_filename(location)"),
        ],
    ),
    JitRows.REASONS: _Table(
        "Declines, fallbacks and recompiles",
        f"total_ns DESC, {_BY_JOB}, event, unit, reason",
        [
            _FUNCTION,
            Column("event", "if(unit = 'region', 'region ', '') || event"),
            Column("reason", "reason"),
            Column("count", "occurrences", _count),
            Column("time", "total_ns", format_duration),
            Column("steps", _listed("steps")),
            # torch.compile's details are stored as "at <path>: ...". The table drops the folders.
            Column("latest", start_of(r"regexp_replace(detail, '^at \S*/', 'at ')", 80)),
        ],
    ),
    JitRows.STEPS: _Table(
        "Stalled steps",
        f"stalled_ns DESC, {_BY_PROCESS}, step",
        [
            Column("step", "step"),
            Column("stalled", "stalled_ns", format_duration),
            Column("compiles", "compiles", _count),
            _RECOMPILES,
            Column("longest", start_of("longest.function", 50)),
            Column("in", tail_of("longest.path")),
        ],
    ),
}


def print_jit(
    store: Store,
    selection: Selection,
    rows: JitRows | None,
    limit: int | None,
    form: Format,
    out: TextIO,
) -> list[str]:
    """Print the report, and return notes. CSV and JSON have the columns of one view."""
    is_overview = rows is None and form is Format.TABLE
    limit = limit or (_OVERVIEW_ROWS if is_overview else None)
    store.freeze()
    notes, found_any = [], False
    for kind in JitRows if is_overview else [rows or JitRows.TRACES]:
        table = _TABLES[kind]
        found = selected_rows(store, f"jit_{kind}", selection).order(table.order)
        if kind is JitRows.STEPS and len(found) and not len(found.filter("step IS NOT NULL")):
            notes.append("these compiles have no steps. Call gputrail.step() once in each.")
            if is_overview:
                continue
        kept = found.limit(limit) if limit else found
        if form is not Format.TABLE:
            render(kept, form, out)
        elif len(found):
            if is_overview:
                out.write(f"\n{table.title}:\n" if found_any else f"{table.title}:\n")
            if "process" in found.columns:
                labels = process_columns(found)
            else:
                jobs = [name for name in ("service", "version") if len(found.unique(name)) > 1]
                labels = [Column(name, name) for name in jobs]
            show(kept, labels + table.columns, out)
        if len(kept) < len(found):
            notes.append(
                f"{len(kept):,} of {len(found):,} {kind} are shown. Raise --limit for more."
            )
        found_any |= bool(len(found))
    if not found_any:
        notes.append(_why_none(store, selection, rows))
    return notes + _hooks_off(store, selection)


def _why_none(store: Store, selection: Selection, rows: JitRows | None) -> str:
    if rows is JitRows.REASONS and len(selected_rows(store, "jit_functions", selection)):
        return "no compile was declined, fell back or was repeated."
    return (
        "no compile matches. They are recorded under `gputrail run`, or after "
        f"gputrail.instrument_jit(). {what_is_stored(store, selection)}"
    )


def _hooks_off(store: Store, selection: Selection) -> list[str]:
    sources = {known.source: compiler for compiler, known in COMPILERS.items()}
    found = store.rows(
        f"""
        SELECT source, count(*), arg_max(sources_off->>source, last_seen_ns)
        FROM _processes SEMI JOIN {filters.selected_processes(selection)} USING (process),
             unnest($sources::VARCHAR[]) AS hooks(source)
        WHERE (sources_off->>source) IS NOT NULL
        GROUP BY source ORDER BY source
        """,
        {"sources": list(sources)},
    )
    return [
        f"compiles by {sources[source]} may be missing from {count:,} process(es): "
        f"{ascii(why)[1:-1]}"
        for source, count, why in found
    ]
