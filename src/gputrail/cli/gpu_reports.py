"""The commands that say where a GPU's time and memory go: timeline and memory."""

import logging
import sys
from typing import Annotated

import typer

from gputrail.cli.options import (
    KERNEL_RULES,
    QUERY,
    FormatOption,
    HostOption,
    RankOption,
    RunOption,
    ServiceOption,
    SinceOption,
    UntilOption,
    VersionOption,
    check_times,
    limit_option,
    with_settings,
)
from gputrail.cli.querying import querying
from gputrail.schemas.config.settings import Settings
from gputrail.schemas.errors import QueryError
from gputrail.schemas.models.reports import Format, MemoryRows, Selection, TimelineRows

log = logging.getLogger(__name__)


@with_settings(*QUERY, *KERNEL_RULES)
def timeline(
    settings: Settings,
    service: ServiceOption = None,
    version: VersionOption = None,
    run: RunOption = None,
    host: HostOption = None,
    rank: RankOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    steps: Annotated[bool, typer.Option("--steps", help="A row for each step.")] = False,
    late: Annotated[
        bool, typer.Option("--late", help="Only the host ranges that kept the GPU idle.")
    ] = False,
    limit: Annotated[int, limit_option("How many of those ranges.")] = 10,
    form: FormatOption = Format.TABLE,
) -> None:
    """Show how busy each GPU was, with what, and why it was idle."""
    from gputrail.sinks.reports.caveats import loss_caveats
    from gputrail.sinks.reports.timeline import print_timeline

    check_times(since, until)
    if steps and late:
        raise QueryError("give --steps or --late, not both. The view gpu_gaps has both.")
    rows = TimelineRows.STEPS if steps else TimelineRows.LATE if late else TimelineRows.DEVICES
    selection = Selection(service, version, host, since_ns=since, until_ns=until, rank=rank)
    with querying(settings, run) as store:
        notes = print_timeline(store, selection, rows, limit, form, sys.stdout)
        effect = "busy time may be too low, and idle time too high"
        notes += loss_caveats(store, selection, effect)
    for note in notes:
        log.warning("%s", note)


@with_settings(*QUERY)
def memory(
    settings: Settings,
    service: ServiceOption = None,
    version: VersionOption = None,
    run: RunOption = None,
    host: HostOption = None,
    rank: RankOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    show: Annotated[
        MemoryRows,
        typer.Option(
            case_sensitive=False,
            help="Live and peak bytes, the same over time, what was live at the peak or at the "
            "end, or what keeps growing.",
        ),
    ] = MemoryRows.USAGE,
    limit: Annotated[int, limit_option("Holders for each allocator.")] = 5,
    form: FormatOption = Format.TABLE,
) -> None:
    """Show live and peak memory, who holds it, and which paths keep growing."""
    from gputrail.sinks.reports import old_data
    from gputrail.sinks.reports.caveats import loss_caveats, ration_caveats
    from gputrail.sinks.reports.memory import print_memory

    check_times(since, until)
    selection = Selection(service, version, host, since_ns=since, until_ns=until, rank=rank)
    with querying(settings, run) as store:
        notes = print_memory(store, selection, show, limit, form, sys.stdout)
        notes += old_data.expired_allocations(store, selection)
        effect = "a lost allocation can hide a peak, and a lost free can look like a leak"
        notes += loss_caveats(store, selection, effect)
        effect = "holders and their rates are lower bounds, and a leak may be missed"
        notes += ration_caveats(store, selection, effect)
    for note in notes:
        log.warning("%s", note)
