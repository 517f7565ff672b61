"""What the exports share: choosing rows, and streaming spans to the native writers."""

from collections.abc import Iterable, Iterator
from typing import Any

import duckdb

from gputrail.schemas.errors import ExportError
from gputrail.schemas.models.exports import Extent
from gputrail.schemas.store import tables
from gputrail.sinks.query import filters
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.caveats import WHY_FOLDED, folded

COLUMNS = [name for name in tables.DECODED.names if name != "short_name"]

_BATCH_ROWS = 8192


def condition(extent: Extent, first_ns: str = "start_ns", last_ns: str | None = None) -> str:
    """A condition for the rows with the extent's labels and steps that overlap its time."""
    return f"{_labels_and_steps(extent)} AND {filters.in_time(extent.selection, first_ns, last_ns)}"


def window_condition(extent: Extent, *window: str) -> str:
    """The same by whole rollup windows, as the reports go. See filters.in_windows()."""
    return f"{_labels_and_steps(extent)} AND {filters.in_windows(extent.selection, *window)}"


def _labels_and_steps(extent: Extent) -> str:
    in_steps = "step BETWEEN {:d} AND {:d}".format(*extent.steps) if extent.steps else "true"
    return f"{filters.labelled(extent.selection)} AND {in_steps}"


def nothing_matches(store: Store, what: str, extent: Extent, *, is_raw: bool = True) -> ExportError:
    """Explain an empty export. `is_raw` says that it lacks the executions that were folded."""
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
    labelled = filters.labelled(extent.selection)
    [(first, last)] = store.rows(
        f"""SELECT min(steps.first), max(steps.last) FROM (
                SELECT unnest(steps) AS steps FROM _rollups WHERE {labelled}
                UNION ALL SELECT unnest(steps) FROM _batches WHERE {labelled}
            )"""
    )
    if first is None:
        return "An event has a step only if its program counts them. "
    return f"The steps go from {first} to {last}. "


def select_list(columns: Iterable[str]) -> str:
    """Select these columns of _spans for native/offline/export/rows.h, which lets any be absent."""
    return ", ".join(f"{c}::BIGINT AS {c}" if c == "unfinished" else c for c in columns)


def batches(relation: duckdb.DuckDBPyRelation) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the number of rows in each batch, and the buffers of its columns."""
    for batch in relation.to_arrow_reader(_BATCH_ROWS):
        columns = {}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if column.null_count < len(column):
                assert column.offset == 0
                parts = [part or b"" for part in column.buffers()]
                columns[name] = (*parts, b"")[:3]
        yield batch.num_rows, columns
