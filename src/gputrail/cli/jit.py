"""The command that explains compile stalls: jit."""

import sys

import click

from gputrail.cli.options import (
    QUERY,
    Choice,
    format_option,
    limit_option,
    with_filters,
    with_settings,
)
from gputrail.cli.querying import querying, warn
from gputrail.schemas.config.settings import Settings
from gputrail.schemas.models.reports import Format, JitRows, Selection


@click.option(
    "--show",
    type=Choice(JitRows),
    help="Only one table. Default: all four, or traces in CSV and JSON.",
)
@limit_option("Rows. Default: all, or 10 in each of four tables.")
@format_option
@with_filters()
@with_settings(*QUERY)
def jit(
    settings: Settings,
    selection: Selection,
    run: str | None,
    show: JitRows | None,
    limit: int | None,
    form: Format,
) -> None:
    """Show compile time, declines, fallbacks and recompiles, and the steps that they stalled."""
    from gputrail.sinks.reports.caveats import loss_caveats, ration_caveats
    from gputrail.sinks.reports.jit import print_jit

    with querying(settings, run) as store:
        notes = print_jit(store, selection, show, limit, form, sys.stdout)
        notes += loss_caveats(store, selection, "compiles may be missing")
        notes += ration_caveats(store, selection, "compiles may lack their outcomes and details")
    warn(notes)
