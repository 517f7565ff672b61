"""The entry point. Heavy libraries load inside the commands that need them."""

import logging
import os
import sys
from typing import Annotated

import typer

from gputrail.cli import (
    capture,
    comparisons,
    delete,
    explain,
    export,
    gpu_reports,
    hangs,
    jit,
    maintenance,
    pipeline,
    reports,
    requests,
    steps,
)
from gputrail.schemas import native
from gputrail.schemas.errors import GputrailError

app = typer.Typer(
    help="A continuous GPU profiler. Begin with `gputrail demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(reports.demo)
app.command(context_settings={"allow_interspersed_args": False})(pipeline.run)
app.command()(pipeline.ship)
app.command()(pipeline.ingest)
app.command()(pipeline.serve)
app.command("import")(pipeline.import_files)
# A query may begin with a comment, which is no flag.
app.command(context_settings={"ignore_unknown_options": True})(reports.sql)
app.command()(reports.runs)
app.command()(explain.explain)
app.command()(hangs.hangs)
app.command()(reports.top)
app.command()(steps.steps)
app.command()(comparisons.diff)
app.command()(comparisons.stragglers)
app.command()(gpu_reports.timeline)
app.command()(gpu_reports.memory)
app.command()(jit.jit)
app.command()(requests.requests)
app.add_typer(export.app, name="export")
app.command()(capture.capture)
app.command()(delete.delete)
app.command()(maintenance.maintain)
app.command()(maintenance.verify)
app.command()(reports.doctor)
for command in app.registered_commands:  # or the list of commands would cut them short
    command.short_help = (command.callback.__doc__ or "").partition("\n")[0]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("gputrail", version("gputrail"))
        raise typer.Exit


def _print_prefix(wanted: bool) -> None:
    if wanted:
        print(native.PREFIX)
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    prefix: Annotated[
        bool,
        typer.Option(
            "--prefix", callback=_print_prefix, help="Print the folder of the C header and library."
        ),
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Log the Kafka client's work.")
    ] = False,
) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("gputrail: %(message)s"))
    # Never the client's debug level, at which it logs the bytes of a login.
    for name, shown in [("gputrail", True), ("kafka", verbose)]:
        logger = logging.getLogger(name)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler if shown else logging.NullHandler())


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        try:
            app(prog_name="gputrail")
        finally:
            sys.stdout.flush()
    except OSError as error:  # the library explains its own; what is left is our output
        if not isinstance(error, BrokenPipeError):
            print(f"gputrail: {error}", file=sys.stderr)
        os._exit(1)  # or Python would try to flush it again
    except GputrailError as error:
        print(f"gputrail: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
