"""What a store holds, for a reader whose filters matched nothing."""

from datetime import datetime

from gputrail.schemas.models.reports import Selection
from gputrail.sinks.query import filters
from gputrail.sinks.query.store import Store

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
    """For a report that found no node: what the selection has instead, or else the store."""
    labelled = filters.labelled(selection)
    node_kinds = store.sql(
        f"""SELECT DISTINCT kind FROM _rollups
            WHERE {labelled} AND {filters.in_windows(selection)} ORDER BY kind"""
    ).fetchall()
    if kinds := [str(kind) for (kind,) in node_kinds]:
        return f"The selection has nodes of these kinds: {', '.join(kinds)}."
    instants = store.sql(
        f"""SELECT kind, count(*) FROM _spans
            WHERE {labelled} AND {filters.in_time(selection, "start_ns")}
              AND kind IN ('marker', 'message', 'alloc', 'free', 'sample')
            GROUP BY kind ORDER BY kind"""
    ).fetchall()
    if instants:
        counts = ", ".join(f"{count:,} of kind {kind}" for kind, count in instants)
        return f"Events were recorded, but only those that take no time: {counts}. {_HOW_TO_TIME}"
    return what_is_stored(store, selection)


def what_is_stored(store: Store, selection: Selection) -> str:
    """Sentences that name the services and versions, and say when each ran."""
    jobs = store.sql(_JOBS).fetchall()
    if not jobs:
        if store.is_narrowed:
            return f"This run has recorded no events. {_HOW_TO_TIME}"
        return "The store has no events yet."
    listed = [
        f"\n  {'no service' if service is None else f'service {service!r}'}"
        f"{f', version {version!r}' * (version is not None)}: "
        f"{_spell_time(first_ns)} to {_spell_time(last_ns)}"
        for service, version, first_ns, last_ns, _ in jobs[:_MAX_LISTED]
    ]
    if len(jobs) > _MAX_LISTED:
        listed.append(
            f"\n  and {len(jobs) - _MAX_LISTED:,} more: "
            'gputrail sql "select distinct service, version from processes"'
        )
    by_time = selection.since_ns is not None or selection.until_ns is not None
    imports = by_time and any(imported for *_, imported in jobs[:_MAX_LISTED])
    return (
        "An imported trace keeps its own times. " * imports
        + f"{'This run' if store.is_narrowed else 'The store'} has, latest to arrive first:"
        + "".join(listed)
    )


def _spell_time(time_ns: int) -> str:
    return datetime.fromtimestamp(time_ns / 1e9).isoformat(timespec="seconds")
