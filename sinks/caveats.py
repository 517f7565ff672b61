"""What a report's reader must know: events that were lost, and time that is not in the totals."""

from gputrail.schemas.reports import Selection
from gputrail.sinks.store import Store

_LONG_OPEN_NS = 5_000_000_000

# By every label that a process has had, not only its last. An empty label chooses those with none.
_SELECTED = """
    WITH selected AS (
        SELECT process, min(first_ns) AS first_ns FROM _batches
        WHERE ($service IS NULL OR coalesce(service, '') = $service)
          AND ($version IS NULL OR coalesce(version, '') = $version)
          AND ($host IS NULL OR host = $host)
          AND ($rank IS NULL OR rank = $rank)
          AND process IS NOT NULL
        GROUP BY process
        HAVING coalesce(max(last_ns) >= $since_ns::BIGINT, true)
           AND coalesce(min(first_ns) < $until_ns::BIGINT, true)
    )
"""

# A message that was rejected could be anyone's, so it counts if it came while these were recorded.
_LOST = f"""{_SELECTED}
    SELECT reason, sum(events), sum(batches) FROM losses SEMI JOIN selected USING (process)
    GROUP BY reason HAVING sum(events) IS DISTINCT FROM 0
    UNION ALL
    SELECT reason, NULL, sum(message_count) FROM rejected
    WHERE arrived_ns >= coalesce($since_ns::BIGINT, 0)
      AND (coalesce($service, $version, $host, $rank::VARCHAR) IS NULL
           OR arrived_ns >= (SELECT min(first_ns) FROM selected))
    GROUP BY reason
    ORDER BY reason
"""

_NOT_ENDED = f"""{_SELECTED}
    SELECT
        sum(unfinished_ranges),
        count(*) FILTER (ended IS NULL AND list_min((open_ranges->>'$[*].time_ns')::BIGINT[])
                                           < last_seen_ns - {_LONG_OPEN_NS})
    FROM processes SEMI JOIN selected USING (process)
"""


def lost(store: Store, selection: Selection) -> list[tuple[str, str]]:
    """Each reason for which the selected processes lost events, with the amount in words."""
    rows = store.sql(_LOST, filters_of(selection)).fetchall()
    return [(why, _amount(events, batches)) for why, events, batches in rows]


def not_ended(store: Store, selection: Selection) -> tuple[int, int]:
    """The ranges that never ended, and the running processes with a range that is long open."""
    [(unfinished, waiting)] = store.sql(_NOT_ENDED, filters_of(selection)).fetchall()
    return unfinished or 0, waiting


def loss_caveats(store: Store, selection: Selection, effect: str) -> list[str]:
    """A sentence that begins with `effect`, if the selected processes lost events."""
    amounts = ", ".join(f"{amount} ({why})" for why, amount in lost(store, selection))
    return [f'{effect}. Lost: {amounts}. See: gputrail sql "from losses"'] if amounts else []


def filters_of(selection: Selection) -> dict[str, str | int | None]:
    """The parts of a selection that choose processes and times, as a query's parameters."""
    return {name: value for name, value in vars(selection).items() if name != "kind"}


def caveats(store: Store, selection: Selection) -> list[str]:
    """A sentence for each way in which the totals of this selection are short."""
    notes = loss_caveats(store, selection, "these totals may be too low")
    unfinished, waiting = not_ended(store, selection)
    if unfinished:
        notes.append(
            f"{unfinished:,} range(s) never ended, and are not in these totals. "
            'See: gputrail sql "select path, duration_ns from spans where unfinished"'
        )
    if waiting:
        notes.append(
            f"{waiting:,} process(es) have a range open for over 5 s, which counts when it ends. "
            'See: gputrail sql "select pid, open_ranges from processes where ended is null"'
        )
    return notes


def _amount(events: int | None, batches: int | None) -> str:
    if events:
        return f"{events:,} events"
    return f"{batches:,} message(s)" if batches else "some events"
