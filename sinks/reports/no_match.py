"""What a store holds, for a reader whose filters matched nothing."""

from gputrail.schemas.models.reports import Selection
from gputrail.sinks.query import filters
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.render import format_time

_MAX_LISTED = 5

_JOBS = """
    SELECT service, version, min(first_ns), max(last_ns), bool_or(state = 'imported')
    FROM _batches
    GROUP BY service, version
    HAVING sum(event_count) > 0 AND min(first_ns) IS NOT NULL
    ORDER BY max(arrived_ns) DESC, max(last_ns) DESC, service, version
"""

_HOW_TO_TIME = (
    "To time work on the host, put gputrail.range() around it, or call "
    "gputrail.instrument_torch(model) for a range per module. For a job that is running, "
    "`gputrail capture` needs no change of code."
)


def what_there_is(store: Store, selection: Selection) -> str:
    """Say what the selection has instead of the wanted nodes, or else what the store has."""
    labelled = filters.labelled(selection)
    node_kinds = store.rows(
        f"""SELECT DISTINCT kind FROM {filters.node_rollups(selection)}
            ORDER BY kind"""
    )
    if kinds := [str(kind) for (kind,) in node_kinds]:
        return f"The selection has nodes of these kinds: {', '.join(kinds)}."
    instants = store.rows(
        f"""SELECT kind, count(*) FROM _spans
            WHERE {labelled} AND {filters.in_time(selection, "start_ns")}
              AND kind IN ('marker', 'message', 'alloc', 'free', 'sample')
            GROUP BY kind ORDER BY kind"""
    )
    if instants:
        counts = ", ".join(f"{count:,} of kind {kind}" for kind, count in instants)
        return f"Events were recorded, but only those that take no time: {counts}. {_HOW_TO_TIME}"
    return what_is_stored(store, selection)


def what_is_stored(store: Store, selection: Selection) -> str:
    """List the services and versions in the store, with the times at which each ran."""
    jobs = store.rows(_JOBS)
    if not jobs:
        if store.is_narrowed:
            return f"This run has recorded no events. {_HOW_TO_TIME}"
        return "The store has no events yet."
    lines = [f"{'This run' if store.is_narrowed else 'The store'} has, latest to arrive first:"]
    for service, version, first_ns, last_ns, _ in jobs[:_MAX_LISTED]:
        job = "no service" if service is None else f"service {service!r}"
        if version is not None:
            job += f", version {version!r}"
        lines.append(f"{job}: {format_time(first_ns, 'T')} to {format_time(last_ns, 'T')}")
    if len(jobs) > _MAX_LISTED:
        lines.append(
            f"and {len(jobs) - _MAX_LISTED:,} more: "
            'gputrail sql "select distinct service, version from processes"'
        )
    if selection.has_times and any(imported for *_, imported in jobs[:_MAX_LISTED]):
        lines[0] = f"An imported trace keeps its own times. {lines[0]}"
    return "\n  ".join(lines)
