"""Fetches the selected rows of a view for a report."""

import duckdb
import pyarrow.compute as pc

from gputrail.schemas.models.reports import Selection
from gputrail.sinks.query import filters
from gputrail.sinks.query.connection import scratch
from gputrail.sinks.query.store import Store


def selected_rows(
    store: Store, view: str, selection: Selection, **more: int
) -> duckdb.DuckDBPyRelation:
    return rows_with_runs(store, filters.view_where(view, selection, **more))


def rows_with_runs(store: Store, table: str) -> duckdb.DuckDBPyRelation:
    """The rows are computed once, however often they are read. A process's rows gain its `run`."""
    rows = store.sql(f"FROM {table}").to_arrow_table()
    if "process" in rows.column_names:
        runs = store.sql("SELECT process, run FROM _run_members").to_arrow_table()
        indices = pc.index_in(rows["process"], runs["process"].combine_chunks())
        rows = rows.append_column("run", runs["run"].take(indices))
    return scratch().from_arrow(rows)
