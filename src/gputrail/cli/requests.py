"""The command that lists a server's requests: requests."""

import sys

from gputrail.cli.options import QUERY, format_option, limit_option, with_filters, with_settings
from gputrail.cli.querying import querying, warn
from gputrail.schemas.config.settings import Settings
from gputrail.schemas.models.reports import Format, Selection


@limit_option("How many of the slowest. Default: 10, or all in CSV and JSON.")
@format_option
@with_filters()
@with_settings(*QUERY)
def requests(
    settings: Settings, selection: Selection, run: str | None, limit: int | None, form: Format
) -> None:
    """Show the queueing, time to first token and decoding of a server's requests."""
    from gputrail.sinks.reports.caveats import loss_caveats, ration_caveats
    from gputrail.sinks.reports.requests import print_requests

    with querying(settings, run) as store:
        notes = print_requests(store, selection, limit, form, sys.stdout)
        effect = "requests may be missing, or lack their figures"
        notes += loss_caveats(store, selection, effect)
        notes += ration_caveats(store, selection, effect)
    warn(notes)
