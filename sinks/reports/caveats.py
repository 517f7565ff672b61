"""What a report's reader must know: events that were lost or folded, and time that is left out."""

from gputrail.schemas.models.reports import Selection
from gputrail.schemas.store.losses import Loss
from gputrail.sinks.query.filters import LABELLED, REACHES_IN, filters_of
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports import old_data

_LONG_OPEN_NS = 5_000_000_000

# By every label that a process has had, not only its last.
_SELECTED = f"""
    WITH selected AS (
        SELECT process, min(first_ns) AS first_ns FROM _batches
        WHERE {LABELLED} AND process IS NOT NULL
        GROUP BY process
        HAVING coalesce(max(last_ns) >= $since_ns::BIGINT, true)
           AND coalesce(min(first_ns) < $until_ns::BIGINT, true)
    )
"""

# A message that was rejected could be anyone's, so it counts if it came while these were recorded.
_LOST = f"""{_SELECTED}
    SELECT reason, sum(events), sum(batches) FROM losses SEMI JOIN selected USING (process)
    WHERE reason != '{Loss.RATIONED.reason}'
    GROUP BY reason HAVING sum(events) IS DISTINCT FROM 0
    UNION ALL
    SELECT reason, NULL, sum(message_count) FROM rejected
    WHERE arrived_ns >= coalesce($since_ns::BIGINT, 0)
      AND (coalesce($service, $version, $host, $rank::VARCHAR) IS NULL
           AND NOT getvariable('_is_narrowed')
           OR arrived_ns >= (SELECT min(first_ns) FROM selected))
    GROUP BY reason
    ORDER BY reason
"""

_RATIONED = f"""{_SELECTED}
    SELECT coalesce(sum(events), 0) FROM losses SEMI JOIN selected USING (process)
    WHERE reason = '{Loss.RATIONED.reason}'
"""

_NOT_ENDED = f"""{_SELECTED}
    SELECT
        sum(unfinished_ranges),
        count(*) FILTER (ended IS NULL AND list_min((open_ranges->>'$[*].time_ns')::BIGINT[])
                                           < last_seen_ns - {_LONG_OPEN_NS})
    FROM _processes SEMI JOIN selected USING (process)
"""

_FOLDED = f"""{_SELECTED}
    SELECT coalesce(sum(execution_count), 0) FROM _folded SEMI JOIN selected USING (process)
    WHERE ($service IS NULL OR coalesce(service, '') = $service)
      AND ($version IS NULL OR coalesce(version, '') = $version)
      AND {REACHES_IN}
      AND ($first_step::BIGINT IS NULL OR last_step >= $first_step AND first_step <= $last_step)
"""

_EXTENDED = f"""{_SELECTED}
    SELECT DISTINCT capture_id FROM captures SEMI JOIN selected USING (process)
    WHERE (options->>'use_extended_profiler') = 'true' AND status NOT IN ('busy', 'refused')
      AND {REACHES_IN}
    ORDER BY capture_id
"""

_COUNTED = "These totals include them"

WHY_FOLDED = "past the event budget or while the spool was filling"


def lost(store: Store, selection: Selection) -> list[tuple[str, str]]:
    """Each reason for which the selected processes lost events that totals may lack, with the
    amount in words."""
    rows = store.sql(_LOST, filters_of(selection)).fetchall()
    return [(why, _amount(why, events, batches)) for why, events, batches in rows]


def rationed(store: Store, selection: Selection) -> int:
    """How many events the selected processes dropped of the kinds that are in no totals."""
    [(events,)] = store.sql(_RATIONED, filters_of(selection)).fetchall()
    return int(events)


def folded(store: Store, selection: Selection, steps: tuple[int, int] | None = None) -> int:
    """The executions of the summaries that reach into the selection, and into these steps."""
    within = dict(zip(("first_step", "last_step"), steps or (None, None), strict=True))
    [(executions,)] = store.sql(_FOLDED, filters_of(selection) | within).fetchall()
    return int(executions)


def not_ended(store: Store, selection: Selection) -> tuple[int, int]:
    """The ranges that never ended, and the running processes with a range that is long open."""
    [(unfinished, waiting)] = store.sql(_NOT_ENDED, filters_of(selection)).fetchall()
    return unfinished or 0, waiting


def extended_captures(store: Store, selection: Selection) -> list[str]:
    """The ids of those that reach into the selection."""
    return [id_ for (id_,) in store.sql(_EXTENDED, filters_of(selection)).fetchall()]


def loss_caveats(store: Store, selection: Selection, effect: str, data: str = "spans") -> list[str]:
    """A sentence that begins with `effect`, if the selected processes lost events, and those on the
    age of the `data` that is read: spans or totals."""
    amounts = ", ".join(f"{amount} ({why})" for why, amount in lost(store, selection))
    notes = [f'{effect}. Lost: {amounts}. See: gputrail sql "from losses"'] if amounts else []
    notes += old_data.expired(store, selection, data)
    return notes + (old_data.widened(store, selection) if data == "totals" else [])


def ration_caveats(store: Store, selection: Selection, effect: str) -> list[str]:
    """A sentence that begins with `effect`, for what reads the kinds of event that are rationed."""
    if not (events := rationed(store, selection)):
        return []
    return [
        f"{effect}. While the spool was filling, {events:,} markers, messages, allocations, frees "
        'or samples were dropped (rationed). See: gputrail sql "from losses"'
    ]


def fold_caveats(
    store: Store, selection: Selection, effect: str, steps: tuple[int, int] | None = None
) -> list[str]:
    """A note with the sentence `effect`, if executions in or around the selection were folded."""
    executions = folded(store, selection, steps)
    return [
        f"{executions:,} executions in or around this selection were folded, {WHY_FOLDED}. "
        f'{effect}. See: gputrail sql "from folded"'
    ] * bool(executions)


def caveats(
    store: Store,
    selection: Selection,
    folding: str = _COUNTED,
    steps: tuple[int, int] | None = None,
) -> list[str]:
    """A sentence for each way in which the totals of this selection are short, and one on what
    `folding` does to them."""
    notes = loss_caveats(store, selection, "these totals may be too low", "totals")
    notes += fold_caveats(store, selection, folding, steps)
    if extended := extended_captures(store, selection):
        notes.append(
            f"{len(extended):,} capture(s) had --extended, such as {extended[0]}. PyTorch's "
            "operators are counted only for that time, in which they slow the ranges around them "
            "and take their self time."
        )
    unfinished, waiting = not_ended(store, selection)
    if unfinished:
        notes.append(
            f"{unfinished:,} range(s) never ended, and are not in these totals. "
            'See: gputrail sql "select path, duration_ns from spans where unfinished"'
        )
    if waiting:
        notes.append(
            f"{waiting:,} process(es) have a range open for over 5 s, which counts when it ends. "
            'See: gputrail sql "from open_ranges order by open_ns desc"'
        )
    return notes


def _amount(reason: str, events: int | None, batches: int | None) -> str:
    if events:
        return f"{events:,} events"
    unit = "file(s)" if reason == Loss.DAMAGED_FILE.reason else "message(s)"
    return f"{batches:,} {unit}" if batches else "some events"
