"""A selection's steps after warm-up, added up in a few blocks of consecutive steps."""

from typing import NamedTuple

from gputrail.schemas.models.reports import Selection
from gputrail.schemas.store.rows import BLOCK_STEPS
from gputrail.sinks.query import filters
from gputrail.sinks.query.store import Store

BLOCKS = 10
_WARM_UP_SHARE = 0.1
_MAX_WARM_UP_STEPS = 100


class Block(NamedTuple):
    step_count: int
    time_ns: float
    run_queue_ns: float | None = None


def step_blocks(
    store: Store, selection: Selection, run: str | None
) -> tuple[list[Block], set[str]]:
    """The blocks in order, and the services that they are of. A step counts where it began."""
    arguments = filters.arguments(selection)
    rows = store.rows(
        f"""
        WITH _middles AS MATERIALIZED (
            FROM _middle_minutes({arguments}, {_MAX_WARM_UP_STEPS}, 0)
        ), _chosen_steps AS MATERIALIZED (
            SELECT service, run, process, min(start_ns) AS start_ns,
                   sum(step_count) AS step_count, sum(duration_ns) AS duration_ns,
                   sum(run_queue_ns) AS run_queue_ns
            FROM (
                FROM _with_middles_added_up('_middles')
                UNION ALL BY NAME FROM _steps SEMI JOIN _without_middles('_middles') USING (process)
                UNION ALL BY NAME FROM _raw_steps({arguments})
            ) AS s
            LEFT JOIN (SELECT process, run FROM _run_members) USING (process)
            WHERE s.step_count > 0 AND s.duration_ns > 0 AND {filters.has_labels(run=run)}
              AND {filters.labelled(selection)} AND {filters.in_time(selection, "s.start_ns")}
            -- With the slow steps put back, a row is the same before and after compaction.
            GROUP BY service, run, process,
                     if(is_by_minute, [step // {BLOCK_STEPS}], [s.start_ns, step])
        )
        SELECT services, step_count, time_ns, run_queue_ns
        FROM _step_blocks('_chosen_steps', {BLOCKS}, {_WARM_UP_SHARE}, {_MAX_WARM_UP_STEPS})
        ORDER BY block
        """
    )
    return [Block(*row[1:]) for row in rows], {service for row in rows for service in row[0]}
