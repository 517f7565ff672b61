"""The commands that say where a GPU's time and memory go: timeline and memory."""

import sys

import click

from gputrail.cli.options import (
    KERNEL_RULES,
    QUERY,
    Choice,
    format_option,
    limit_option,
    with_filters,
    with_settings,
)
from gputrail.cli.querying import querying, warn
from gputrail.schemas.config.settings import Settings
from gputrail.schemas.errors import QueryError
from gputrail.schemas.models.reports import Format, MemoryRows, Selection, TimelineRows


@click.option("--steps", is_flag=True, help="A row for each step.")
@click.option("--late", is_flag=True, help="Only the host ranges that kept the GPU idle.")
@limit_option("How many of those ranges.", default=10)
@format_option
@with_filters()
@with_settings(*QUERY, *KERNEL_RULES)
def timeline(
    settings: Settings,
    selection: Selection,
    run: str | None,
    steps: bool,
    late: bool,
    limit: int,
    form: Format,
) -> None:
    """Show how busy each GPU was, with what, and why it was idle."""
    from gputrail.sinks.reports.caveats import loss_caveats
    from gputrail.sinks.reports.timeline import print_timeline

    if steps and late:
        raise QueryError("give --steps or --late, not both. The view gpu_gaps has both.")
    rows = TimelineRows.STEPS if steps else TimelineRows.LATE if late else TimelineRows.DEVICES
    with querying(settings, run) as store:
        notes = print_timeline(store, selection, rows, limit, form, sys.stdout)
        effect = "busy time may be too low, and idle time too high"
        notes += loss_caveats(store, selection, effect)
    warn(notes)


@click.option(
    "--show",
    type=Choice(MemoryRows),
    default=MemoryRows.USAGE.value,
    help="Live and peak bytes, the same over time, what was live at the peak or at the "
    "end, or what keeps growing.",
)
@limit_option("Holders for each allocator.", default=5)
@format_option
@with_filters()
@with_settings(*QUERY)
def memory(
    settings: Settings,
    selection: Selection,
    run: str | None,
    show: MemoryRows,
    limit: int,
    form: Format,
) -> None:
    """Show live and peak memory, who holds it, and which paths keep growing."""
    from gputrail.sinks.reports import old_data
    from gputrail.sinks.reports.caveats import loss_caveats, ration_caveats
    from gputrail.sinks.reports.memory import print_memory

    with querying(settings, run) as store:
        notes = print_memory(store, selection, show, limit, form, sys.stdout)
        notes += old_data.expired_allocations(store, selection)
        effect = "a lost allocation can hide a peak, and a lost free can look like a leak"
        notes += loss_caveats(store, selection, effect)
        effect = "holders and their rates are lower bounds, and a leak may be missed"
        notes += ration_caveats(store, selection, effect)
    warn(notes)
