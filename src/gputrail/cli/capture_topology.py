"""`gputrail capture --topology`: its flags, and the verdicts that it prints."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from gputrail.schemas.config.settings import Settings
from gputrail.schemas.models.capture_mechanism import CaptureMechanism
from gputrail.schemas.models.coverage import TopologyCapture, Verdict
from gputrail.schemas.models.reports import Format

log = logging.getLogger(__name__)

TopologyOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", readable=False, help="Capture the serving topology in this TOML file."
    ),
]
MechanismOption = Annotated[
    CaptureMechanism | None,
    typer.Option(case_sensitive=False, help="How to. Default: the file's, or managed_collection."),
]
OutputOption = Annotated[
    Path | None,
    typer.Option(
        "--output",
        "-o",
        metavar="DIR",
        readable=False,
        help="Where its folder is made. Default: gputrail/captures under XDG_DATA_HOME.",
    ),
]


def run(
    settings: Settings,
    topology: Path,
    mechanism: CaptureMechanism | None,
    output: Path | None,
    form: Format,
    incomplete: int,
) -> int:
    """Returns the exit code, which is `incomplete` if only some of it was captured."""
    from gputrail.app.capture_topology import run_topology
    from gputrail.producers.captures.topology.scheduler import StopSignals

    stop = StopSignals()
    result = run_topology(settings, topology, mechanism, output, stop)
    _print(result, form)
    complete = sum(each.verdict is Verdict.COMPLETE for each in result.coverage)
    log.info(
        "capture %s is %s: %d of %d covered. Its files are in %s",
        result.capture_id,
        "complete" if result.is_complete else "incomplete",
        complete,
        len(result.coverage),
        result.folder,
    )
    if stop.signals:
        return 128 + stop.signals[0]
    return 0 if result.is_complete else incomplete if complete else 1


def _print(result: TopologyCapture, form: Format) -> None:
    from gputrail.sinks.reports.render import relation_of, render

    rows = [
        {"capture_id": result.capture_id, **vars(each), "artifacts": list(map(str, each.artifacts))}
        for each in result.coverage
    ]
    columns: dict[str, object] = {"window": "text", "replica": "text", "rank": "bigint"}
    columns |= {"verdict": "text", "events": "bigint", "detail": "text"}
    if form is not Format.TABLE:
        columns = {"capture_id": "text", **columns, "artifacts": ["text"]}
    render(relation_of(rows, columns), form, sys.stdout, {"events": "{:,}".format})
    sys.stdout.flush()
