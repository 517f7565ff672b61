"""What a store holds, for a reader whose filters matched nothing."""

from datetime import datetime

from gputrail.schemas.models.reports import Selection
from gputrail.sinks.query.filters import LABELLED, filters_of
from gputrail.sinks.query.store import Store

_MAX_LISTED = 5

_JOBS = """
    SELECT service, version, min(first_ns), max(last_ns), bool_or(state = 'imported')
    FROM _batches
    GROUP BY service, version
    HAVING sum(event_count) > 0 AND min(first_ns) IS NOT NULL
    ORDER BY max(arrived_ns) DESC, max(last_ns) DESC, service, version
"""

_NODE_KINDS = f"""
    SELECT DISTINCT kind FROM _rollups
    WHERE {LABELLED}
      AND coalesce(window_ns::HUGEINT + _length(window_length_ns) > $since_ns::BIGINT, true)
      AND coalesce(window_ns < $until_ns::BIGINT, true)
    ORDER BY kind
"""

_INSTANTS = f"""
    SELECT kind, count(*) FROM _spans
    WHERE {LABELLED} AND kind IN ('marker', 'message', 'alloc', 'free', 'sample')
      AND coalesce(start_ns >= $since_ns::BIGINT, true)
      AND coalesce(start_ns < $until_ns::BIGINT, true)
    GROUP BY kind ORDER BY kind
"""

_HOW_TO_TIME = (
    "To time work on the host, put gputrail.range() around it, or call "
    "gputrail.instrument_torch(model) for a range per module. For a job that is running, "
    "`gputrail capture` needs no change of code."
)


def what_there_is(store: Store, selection: Selection) -> str:
    """For a report that found no node: what the selection has instead, or else the store."""
    filters = filters_of(selection)
    if kinds := [str(kind) for (kind,) in store.sql(_NODE_KINDS, filters).fetchall()]:
        return f"The selection has nodes of these kinds: {', '.join(kinds)}."
    if instants := store.sql(_INSTANTS, filters).fetchall():
        counts = ", ".join(f"{count:,} of kind {kind}" for kind, count in instants)
        return f"Events were recorded, but only those that take no time: {counts}. {_HOW_TO_TIME}"
    return what_is_stored(store, selection)


def what_is_stored(store: Store, selection: Selection) -> str:
    """Sentences that name the services and versions, and say when each ran."""
    jobs = store.sql(_JOBS).fetchall()
    [(is_one_run,)] = store.sql("SELECT getvariable('_is_narrowed')").fetchall()
    if not jobs:
        if is_one_run:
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
        + f"{'This run' if is_one_run else 'The store'} has, latest to arrive first:"
        + "".join(listed)
    )


def _spell_time(time_ns: int) -> str:
    return datetime.fromtimestamp(time_ns / 1e9).isoformat(timespec="seconds")
