"""The command `hangs`."""

import sys

import click

from gputrail.cli.options import (
    QUERY,
    format_option,
    with_filters,
    with_settings,
)
from gputrail.cli.querying import querying, warn
from gputrail.schemas.config.settings import Settings
from gputrail.schemas.models.reports import Format, Selection


@click.option("--past", is_flag=True, help="The stalls after which the job went on or restarted.")
@format_option
@with_filters()
@with_settings(*QUERY)
def hangs(
    settings: Settings, selection: Selection, run: str | None, past: bool, form: Format
) -> None:
    """Name the rank that a hung job waits for, and show where each rank is."""
    from gputrail.sinks.reports.hangs import print_hangs

    with querying(settings, run) as store:
        notes = print_hangs(store, selection, past, form, sys.stdout)
    warn(notes)
