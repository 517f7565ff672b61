"""What a report's reader must know of old data: that it has expired, or goes by the hour."""

from datetime import datetime

from gputrail.schemas.models.reports import Selection
from gputrail.schemas.store.tables import COARSE_WINDOW_NS
from gputrail.sinks.query.filters import CHOSEN_PROCESSES, LABELLED, REACHES_IN, filters_of
from gputrail.sinks.query.store import Store

_EXPIRED = f"""
    SELECT data, max(end_ns), arg_max(reason, end_ns) FROM expired
    WHERE {LABELLED}
      AND {REACHES_IN}
    GROUP BY data
"""
_WHY = {
    "size": " under the size cap",
    "disk": " as the store's disk was short of room",
    "deleted": " in a deletion that is not finished",
}


def expired(store: Store, selection: Selection, data: str) -> list[str]:
    """A sentence, if any of the selection's `spans` or `totals` have expired."""
    return [
        f"{'raw spans' if data == 'spans' else data} {_up_to(end_ns)}have expired"
        f"{_WHY.get(reason, '')}"
        f"{', so what is read from them leaves that time out' if data == 'spans' else ''}. "
        'See: gputrail sql "from expired"'
        for found, end_ns, reason in store.sql(_EXPIRED, filters_of(selection)).fetchall()
        if found == data
    ]


def expired_allocations(store: Store, selection: Selection) -> list[str]:
    """A sentence, if memory that the selected processes still hold may have no record."""
    found = store.sql(
        f"""SELECT 1 FROM expired SEMI JOIN {CHOSEN_PROCESSES} USING (process)
            WHERE data = 'spans' LIMIT 1""",
        filters_of(selection),
    ).fetchall()
    note = "these processes' early allocations have expired, so holders may be missing."
    return [note] if found else []


def widened(store: Store, selection: Selection) -> list[str]:
    """A sentence, if an end of the selection lies inside an hour that is one window."""
    ends = [at for at in (selection.since_ns, selection.until_ns) if at and at % COARSE_WINDOW_NS]
    if not ends:
        return []
    hours = ", ".join(str(at - at % COARSE_WINDOW_NS) for at in ends)
    found = store.sql(
        f"""SELECT 1 FROM _rollups
            WHERE window_length_ns IS NOT NULL AND window_ns IN ({hours})
              AND {LABELLED} LIMIT 1""",
        {name: vars(selection)[name] for name in ("service", "version", "host", "rank")},
    ).fetchall()
    note = (
        "these times go by whole hours. Totals are kept by the hour when they are old, or when the "
        "spool or the store is short of room."
    )
    return [note] if found else []


def _up_to(time_ns: int | None) -> str:
    if time_ns is None:
        return ""
    return f"up to {datetime.fromtimestamp(time_ns / 1e9):%Y-%m-%d %H:%M:%S} "
