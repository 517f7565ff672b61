"""What a report's reader must know: events that were lost, and time that is not in the totals."""

from gputrail.schemas.reports import Selection
from gputrail.sinks.store import Store

_LONG_OPEN_NS = 5_000_000_000

# By every label that a process has had, not only its last.
_SELECTED = """
    WITH selected AS (
        SELECT process, min(first_ns) AS first_ns FROM _batches
        WHERE ($service IS NULL OR service = $service)
          AND ($version IS NULL OR version = $version)
          AND ($host IS NULL OR host = $host)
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
      AND (coalesce($service, $version, $host) IS NULL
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


def caveats(store: Store, selection: Selection) -> list[str]:
    """A sentence for each way in which the totals of this selection are short."""
    wanted = {name: value for name, value in vars(selection).items() if name != "kind"}
    lost = store.sql(_LOST, wanted).fetchall()
    [(unfinished, waiting)] = store.sql(_NOT_ENDED, wanted).fetchall()
    notes = []
    if lost:
        amounts = ", ".join(f"{_amount(events, batches)} ({why})" for why, events, batches in lost)
        notes.append(
            f'these totals may be too low. Lost: {amounts}. See: gputrail sql "from losses"'
        )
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
