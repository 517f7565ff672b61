"""The command that takes a run or a version out of the store."""

import logging
import sys

import click

from gputrail.cli.options import (
    QUERY,
    filter_option,
    with_settings,
)
from gputrail.cli.querying import querying
from gputrail.cli.signals import stop_on_signal
from gputrail.schemas.config.settings import Settings
from gputrail.schemas.errors import QueryError

log = logging.getLogger(__name__)


@filter_option("service", "The service of that --version.")
@filter_option("version", "Delete this version of --service.")
@filter_option("run", "Delete this run. The start of its id will do.")
@click.option("--yes", is_flag=True, help="Do not ask.")
@with_settings(*QUERY)
def delete(
    settings: Settings, service: str | None, version: str | None, run: str | None, yes: bool
) -> None:
    """Delete a run, or a version of a service, for good. It shows what will go, and asks."""
    from gputrail.app.delete import choose_run, choose_version, delete
    from gputrail.sinks.reports.columns import Column, show

    by_run = run is not None and service is None and version is None
    by_version = run is None and service is not None and version is not None
    if not (by_run or by_version):
        raise click.BadParameter("give --service and --version, or else --run. See: gputrail runs")
    with querying(settings) as store:
        store.freeze()
        if service is not None and version is not None:
            choice = choose_version(store, service, version)
        else:
            choice = choose_run(store, run or "")
        show(choice.listing, [Column(name, name) for name in choice.listing.columns], sys.stdout)
        sys.stdout.flush()
        if choice.listing.filter("state = 'running'").fetchall():
            log.warning("a run is still going. What its recorders send from now on is dropped too.")
        if not yes:
            _ask(settings)
    delete(settings.store, choice.targets, stop_on_signal())
    log.info(
        "deleted. Maintenance removes the old files after an hour, or at once with: "
        "gputrail maintain --delete-now"
    )


def _ask(settings: Settings) -> None:
    if sys.stdin is None or not sys.stdin.isatty():
        raise QueryError("nothing was deleted, as there is no terminal to ask on. Add --yes.")
    print(
        f"Delete this from {settings.store} for good? [y/N] ", end="", file=sys.stderr, flush=True
    )
    if sys.stdin.buffer.readline().strip().lower() not in (b"y", b"yes"):
        raise QueryError("nothing was deleted.")
