"""A folder with a plain Parquet file for each of the main views."""

from pathlib import Path

from gputrail.schemas.models.exports import Extent
from gputrail.sinks.exports import spans
from gputrail.sinks.query import filters
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports import old_data
from gputrail.sinks.reports.caveats import folded

# Small enough that a group of long kernel names, for each thread, fits in the export's memory.
_OPTIONS = "FORMAT parquet, COMPRESSION zstd, ROW_GROUP_SIZE 61440"

_FILTERED = "steps", "folded_stretches", "path_tree", "gpu_timeline", "gpu_steps", "memory_usage"


def _queries(extent: Extent) -> dict[str, str]:
    """The query for each file. It applies the times as that view's report does."""
    selection = extent.selection
    of_processes = f"process IN (FROM {filters.selected_processes(selection)})"
    live = spans.condition(extent, "allocated_ns", "coalesce(freed_ns, getvariable('_too_large'))")
    at_the_time = spans.condition(extent, "time_ns")
    return {
        "node_stats": f"""FROM node_stats WHERE false
            UNION ALL BY NAME FROM {filters.selected_nodes(selection)}""",
        "node_windows": f"FROM node_windows WHERE {spans.window_condition(extent)}",
        "folded": f"FROM folded WHERE {spans.condition(extent, last_ns='end_ns')}",
        "allocations": f"FROM allocations WHERE {live}",
        "device_readings": f"FROM device_readings WHERE {at_the_time}",
        "allocator_readings": f"FROM allocator_readings WHERE {at_the_time}",
        "processes": f"FROM processes WHERE {of_processes}",
        "losses": f"FROM losses WHERE process IS NULL OR {of_processes}",
        **{view: f"FROM {filters.view_where(view, selection)}" for view in _FILTERED},
    }


def parquet(store: Store, extent: Extent, folder: Path) -> None:
    raw = f"SELECT 1 FROM _spans WHERE {spans.condition(extent)} LIMIT 1"
    elsewhere = folded(store, extent.selection) or old_data.expired(
        store, extent.selection, "spans"
    )
    if not store.rows(raw) and not elsewhere:
        raise spans.nothing_matches(store, "event", extent, is_raw=False)

    def write(view: str, query: str) -> None:
        file = filters.literal(str(folder / f"{view}.parquet"))
        store.sql(f"COPY ({query}) TO {file} ({_OPTIONS})")

    for view, query in _queries(extent).items():
        write(view, query)
    store.spill_early()
    write("spans", f"FROM spans WHERE {spans.condition(extent)}")
