"""What a store holds, for a reader whose filters matched nothing."""

from datetime import datetime

from gputrail.sinks.store import Store

_MAX_LISTED = 5

_JOBS = """
    SELECT service, version, min(first_ns), max(last_ns), bool_or(state = 'imported')
    FROM _batches
    GROUP BY service, version
    HAVING sum(event_count) > 0 AND min(first_ns) IS NOT NULL
    ORDER BY max(arrived_ns) DESC, max(last_ns) DESC, service, version
"""


def what_is_stored(store: Store) -> str:
    """Sentences that name the services and versions, and say when each ran."""
    jobs = store.sql(_JOBS).fetchall()
    if not jobs:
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
    imports = any(imported for *_, imported in jobs[:_MAX_LISTED])
    return (
        "An imported trace keeps its own times. " * imports
        + "The store has, latest to arrive first:"
        + "".join(listed)
    )


def _spell_time(time_ns: int) -> str:
    return datetime.fromtimestamp(time_ns / 1e9).isoformat(timespec="seconds")
