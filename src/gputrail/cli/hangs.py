"""The command `hangs`."""

import sys
from typing import Annotated

import typer

from gputrail.cli.options import QUERY, FormatOption, with_filters, with_settings
from gputrail.cli.querying import querying, warn
from gputrail.schemas.config.settings import Settings
from gputrail.schemas.models.reports import Format, Selection


@with_settings(*QUERY)
@with_filters()
def hangs(
    settings: Settings,
    selection: Selection,
    run: str | None,
    past: Annotated[
        bool, typer.Option("--past", help="The stalls after which the job went on or restarted.")
    ] = False,
    form: FormatOption = Format.TABLE,
) -> None:
    """Name the rank that a hung job waits for, and show where each rank is."""
    from gputrail.sinks.reports.hangs import print_hangs

    with querying(settings, run) as store:
        notes = print_hangs(store, selection, past, form, sys.stdout)
    warn(notes)
