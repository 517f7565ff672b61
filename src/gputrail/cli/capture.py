"""The command that looks deeper at running processes for a while: capture."""

import logging
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.exceptions import Exit

from gputrail.cli import capture_topology
from gputrail.cli.options import (
    KAFKA,
    KERNEL_RULES,
    Choice,
    filter_option,
    format_option,
    limit_option,
    with_settings,
)
from gputrail.cli.querying import warn
from gputrail.cli.signals import exit_on_signal
from gputrail.schemas.config.settings import Settings
from gputrail.schemas.errors import RequestError
from gputrail.schemas.models.capture_mechanism import CaptureMechanism
from gputrail.schemas.models.reports import CaptureRows, Format

if TYPE_CHECKING:
    from gputrail.schemas.models.capture_requests import Answer, CaptureResult, Request
    from gputrail.sinks.query.store import Store

log = logging.getLogger(__name__)

INCOMPLETE = 3  # the exit code when some processes traced, and not all to the end
_SUMMARY_ROWS = 10


@dataclass(frozen=True)
class Output:
    """Which rows to print; None is the whole summary."""

    rows: CaptureRows | None
    limit: int | None
    form: Format


@click.option("--service", help="The service to trace.")
@click.option("--duration", type=float, metavar="SECONDS", help="How long to trace, up to 600.")
@click.option(
    "--rank", type=int, multiple=True, metavar="R", help="Only this rank. May be repeated."
)
@filter_option("version", "Only this version.")
@filter_option("host", "Only this host.")
@click.option("--step", is_flag=True, help="Break down each step of each worker.")
@click.option("--kernel", is_flag=True, help="Keep every kernel, copy and memset.")
@click.option("--extended", is_flag=True, help="Record PyTorch's operators.")
@click.option("--gpu", is_flag=True, help="Take device readings and stream times.")
@click.option("--sample", is_flag=True, help="Sample Python's stacks.")
@click.option(
    "--wait", type=float, metavar="SECONDS", help="How long to wait for answers. Default: 3, or 5."
)
@click.option(
    "--id", "earlier", metavar="ID", help="Only print the summary of this earlier capture."
)
@click.option(
    "--show", type=Choice(CaptureRows), help="Only this part. For CSV and JSON: processes."
)
@limit_option("Rows. Default: 10, or all of --show.")
@click.option(
    "--topology", type=Path, metavar="FILE", help="Capture the serving topology in this TOML file."
)
@click.option(
    "--mechanism",
    type=Choice(CaptureMechanism),
    help="How to. Default: the file's, or managed_collection.",
)
@click.option(
    "--output",
    "-o",
    "folder",
    type=Path,
    metavar="DIR",
    help="Where its folder is made. Default: gputrail/captures under XDG_DATA_HOME.",
)
@format_option
@with_settings("store", "spool", "query_bytes", *KERNEL_RULES, *KAFKA)
def capture(
    settings: Settings,
    service: str | None,
    duration: float | None,
    rank: tuple[int, ...],
    version: str | None,
    host: str | None,
    step: bool,
    kernel: bool,
    extended: bool,
    gpu: bool,
    sample: bool,
    wait: float | None,
    earlier: str | None,
    show: CaptureRows | None,
    limit: int | None,
    topology: Path | None,
    mechanism: CaptureMechanism | None,
    folder: Path | None,
    form: Format,
) -> None:
    """Trace running processes more deeply for a while, and print what was found.

    With no profiler named, it uses --step, --kernel and --sample.
    """
    output = Output(show or (None if form is Format.TABLE else CaptureRows.PROCESSES), limit, form)
    switches = step, kernel, extended, gpu, sample
    if topology is not None:
        others = {service, duration, version, host, wait, earlier, show, limit}
        if rank or any(switches) or others != {None}:
            raise RequestError("--topology goes only with --mechanism, --output and --format.")
        ended = capture_topology.run(settings, topology, mechanism, folder, form, INCOMPLETE)
        raise Exit(ended)
    if mechanism or folder:
        raise RequestError("--mechanism and --output are for a topology: add --topology FILE.")
    if earlier is not None:
        if rank or any(switches) or {service, duration, version, host, wait} != {None}:
            raise RequestError("--id prints an earlier capture: leave out what asks for a new one.")
        return _print_earlier(settings, earlier, output)
    if service is None or duration is None:
        raise RequestError(
            "say what to trace, as in: gputrail capture --service trainer --duration 10"
        )
    from gputrail.app.capture import make_request, options_of

    opts = options_of(duration, switches)
    request = make_request(settings, opts, service, version, host, rank, wait)
    result = _ask(settings, request, patient=wait is not None)
    _print_result(settings, result, output)
    raise Exit(_exit_code(result))


def _ask(settings: Settings, request: "Request", *, patient: bool) -> "CaptureResult":
    from gputrail.app.capture import run_capture
    from gputrail.cli.progress import progress_bar
    from gputrail.schemas.models.capture_requests import Status

    exit_on_signal()  # so that the request is withdrawn
    seen: dict[str, Answer] = {}
    try:
        with progress_bar() as bar:

            def progress(answers: "tuple[Answer, ...]", share: float) -> None:
                before = dict(seen)
                seen.update((answer.process, answer) for answer in answers)
                if answers and not before:
                    profilers = ", ".join(request.opts.profilers())
                    seconds = request.opts.duration
                    log.info("capture %s: %s for %g s", request.capture, profilers, seconds)
                for answer in answers:
                    if answer.status is Status.DIED and before.get(answer.process) != answer:
                        log.warning("process %s on %r died", answer.pid, answer.host)
                bar(_count_statuses(answers) or "waiting for answers", share)

            return run_capture(settings, request, progress, patient=patient)
    except SystemExit:
        later = f" For what was traced: gputrail capture --id {request.capture}" if seen else ""
        log.warning("the request is withdrawn.%s", later)
        raise


def _count_statuses(answers: "tuple[Answer, ...]") -> str:
    counts = Counter(answer.status for answer in answers)
    return ", ".join(f"{count:,} {status}" for status, count in counts.most_common())


def _exit_code(result: "CaptureResult") -> int:
    if result.complete:
        return 0
    missing = f", {len(result.missing_ranks):,} rank(s) missing" if result.missing_ranks else ""
    traced = any(answer.traced for answer in result.answers)
    verdict = "the capture is incomplete" if traced else "nothing was captured"
    log.warning("%s: %s%s.", verdict, _count_statuses(result.answers), missing)
    return INCOMPLETE if traced else 1


def _print_result(settings: Settings, result: "CaptureResult", output: Output) -> None:
    from gputrail.app.query import store_of
    from gputrail.sinks.reports.capture_processes import answered, print_processes
    from gputrail.sinks.storage.delta_reader import store_exists

    if output.rows in (None, CaptureRows.PROCESSES):
        print_processes(answered(result), output.form, sys.stdout)
    warn(result.notes)
    if store_exists(settings.store):
        with store_of(settings) as store:
            _print_findings(store, result.capture_id, output)


def _print_earlier(settings: Settings, id_prefix: str, output: Output) -> None:
    """Print the summary of any capture that is in the store or the spool."""
    from gputrail.app.query import open_for_command
    from gputrail.sinks.query.errors import query_errors
    from gputrail.sinks.reports.capture_lookup import find_capture
    from gputrail.sinks.reports.capture_processes import print_processes, recorded

    with open_for_command(settings) as store, query_errors():
        capture_id = find_capture(store, id_prefix)
        if output.rows in (None, CaptureRows.PROCESSES):
            print_processes(recorded(store, capture_id), output.form, sys.stdout)
        _print_findings(store, capture_id, output)


def _print_findings(store: "Store", capture_id: str, output: Output) -> None:
    from gputrail.sinks.query.errors import query_errors
    from gputrail.sinks.reports import capture_summary as summary

    if output.rows is CaptureRows.PROCESSES:
        return
    store.freeze()
    with query_errors():
        if output.rows is None:
            summary.print_findings(store, capture_id, output.limit or _SUMMARY_ROWS, sys.stdout)
        else:
            summary.print_rows(
                store, capture_id, output.rows, output.limit, output.form, sys.stdout
            )
        warn(summary.capture_caveats(store, capture_id))
