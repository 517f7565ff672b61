"""A selection's steps after warm-up, added up in a few blocks of consecutive steps."""

from typing import NamedTuple

from gputrail.schemas.models.reports import Selection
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
    rows = store.rows(
        f"""
        WITH _chosen_steps AS MATERIALIZED (
            SELECT service, run, process, start_ns, step_count, duration_ns, run_queue_ns
            FROM {filters.view_where("steps", selection)}
            WHERE step_count > 0 AND duration_ns > 0 AND {filters.has_labels(run=run)}
              AND {filters.in_time(selection, "start_ns")}
        )
        SELECT services, step_count, time_ns, run_queue_ns
        FROM _step_blocks('_chosen_steps', {BLOCKS}, {_WARM_UP_SHARE}, {_MAX_WARM_UP_STEPS})
        ORDER BY block
        """
    )
    return [Block(*row[1:]) for row in rows], {service for row in rows for service in row[0]}
