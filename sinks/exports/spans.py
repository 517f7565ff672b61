"""What the exports share: choosing rows, and streaming spans to the native writers."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import duckdb

from gputrail.schemas.errors import ExportError
from gputrail.schemas.models.exports import Extent
from gputrail.schemas.store import tables
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.caveats import WHY_FOLDED, folded

COLUMNS = [name for name in tables.DECODED.names if name != "short_name"]

_BATCH_ROWS = 8192
_MEMORY_BYTES, _MEMORY_BYTES_A_THREAD = 250_000_000, 75_000_000
_MAX_THREADS = 4  # more would only wait for the one that writes


@contextmanager
def snapshot(store: Store) -> Iterator[None]:
    """All queries see the same commits, and what does not fit in memory goes to TMPDIR."""
    store.freeze()
    with tempfile.TemporaryDirectory(prefix="gputrail-export-") as folder:
        store.sql(f"SET temp_directory = {literal(folder)}")
        yield


def limit_memory(store: Store) -> None:
    """For queries that stream or sort spans. Those that merge histograms cannot spill."""
    [(cores,)] = store.sql("SELECT current_setting('threads')").fetchall()
    threads = min(cores, _MAX_THREADS)
    store.sql(f"SET threads = {threads}")
    store.sql(f"SET memory_limit = '{_MEMORY_BYTES + threads * _MEMORY_BYTES_A_THREAD}B'")


def literal(value: str | int) -> str:
    """Filters go in as text: a query with parameters is run at once, and so is not streamed."""
    if isinstance(value, int):
        return str(value)
    return "'" + value.encode(errors="replace").decode().replace("'", "''") + "'"


def condition(extent: Extent, first_ns: str = "start_ns", last_ns: str | None = None) -> str:
    """For the rows with these labels and steps whose first and last moments reach into the time."""
    chosen = extent.selection
    labels = {name: getattr(chosen, name) for name in ("service", "version", "host", "rank")}
    parts = [f"{name} = {literal(value)}" for name, value in labels.items() if value is not None]
    if chosen.since_ns is not None:
        parts.append(f"{last_ns or first_ns} >= {chosen.since_ns}")
    if chosen.until_ns is not None:
        parts.append(f"{first_ns} < {chosen.until_ns}")
    if extent.steps is not None:
        parts.append("step BETWEEN {} AND {}".format(*extent.steps))
    return " AND ".join(parts) or "true"


def window_condition(
    extent: Extent, window_ns: str = "window_ns", length_ns: str = "window_length_ns"
) -> str:
    """As the reports go by whole windows."""
    return condition(extent, window_ns, f"{window_ns}::HUGEINT + _length({length_ns}) - 1")


def arguments(extent: Extent) -> list[str]:
    """For a view's macro that filters."""
    given = vars(extent.selection).items()
    return [f"{name} := {literal(value)}" for name, value in given if value is not None]


def nothing_matches(store: Store, what: str, extent: Extent, *, is_raw: bool = True) -> ExportError:
    """`is_raw` is whether the export lacks the executions that were folded."""
    nothing = f"no {what} matches, so nothing was written."
    if is_raw and folded(store, extent.selection, extent.steps):
        return ExportError(
            f"{nothing} The executions of {'these steps' if extent.steps else 'this selection'} "
            f"were folded, {WHY_FOLDED}, and have only totals. To see those: gputrail top. To see "
            'what is not raw: gputrail sql "from folded_stretches"'
        )
    steps = _which_steps(store, extent) if extent.steps else ""
    return ExportError(f'{nothing} {steps}To see what is stored: gputrail sql "from processes"')


def _which_steps(store: Store, extent: Extent) -> str:
    labelled = condition(Extent(replace(extent.selection, since_ns=None, until_ns=None)))
    [(first, last)] = store.sql(
        f"""SELECT min(steps.first), max(steps.last) FROM (
                SELECT unnest(steps) AS steps FROM _rollups WHERE {labelled}
                UNION ALL SELECT unnest(steps) FROM _batches WHERE {labelled}
            )"""
    ).fetchall()
    if first is None:
        return "An event has a step only if its program counts them. "
    return f"The steps go from {first} to {last}. "


def select_list(columns: Iterable[str]) -> str:
    """These columns of _spans, for native/offline/export/rows.h. Any other reads as NULL."""
    return ", ".join(f"{c}::BIGINT AS {c}" if c == "unfinished" else c for c in columns)


def batches(relation: duckdb.DuckDBPyRelation) -> Iterator[tuple[int, dict[str, Any]]]:
    """The number of rows in each batch, and its columns' buffers."""
    for batch in relation.to_arrow_reader(_BATCH_ROWS):
        columns = {}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if column.null_count < len(column):
                assert column.offset == 0
                parts = [part or b"" for part in column.buffers()]
                columns[name] = (*parts, b"")[:3]
        yield batch.num_rows, columns
