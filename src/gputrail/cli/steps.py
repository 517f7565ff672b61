"""The command `steps`."""

import sys

import click

from gputrail.cli.options import (
    QUERY,
    format_option,
    limit_option,
    with_filters,
    with_settings,
)
from gputrail.cli.querying import querying, warn
from gputrail.schemas.config.settings import Settings
from gputrail.schemas.models.reports import Format, Selection

_TABLE_ROWS = 20


@click.option("--slowest", is_flag=True, help="The slowest steps, and not the latest.")
@limit_option("Rows. Default: 20 in a table.")
@format_option
@with_filters()
@with_settings(*QUERY)
def steps(
    settings: Settings,
    selection: Selection,
    run: str | None,
    slowest: bool,
    limit: int | None,
    form: Format,
) -> None:
    """Show how long each step took, and in what."""
    from gputrail.sinks.reports.caveats import loss_caveats
    from gputrail.sinks.reports.steps import print_steps

    limit = limit or (_TABLE_ROWS if form is Format.TABLE else None)
    with querying(settings, run) as store:
        notes = print_steps(store, selection, slowest, limit, form, sys.stdout)
        notes += loss_caveats(store, selection, "some steps may be missing, or lack figures")
    warn(notes)
