"""`gputrail export grafana`. Unlike the other exports, it reads no store."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from gputrail.sinks.exports.grafana.files import PROVISIONING, grafana_files, write_files

log = logging.getLogger(__name__)


def grafana(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="The folder to write into.")
    ] = Path("gputrail-grafana"),
    url: Annotated[
        str, typer.Option(help="`gputrail serve`, as Grafana and Prometheus reach it.")
    ] = "http://127.0.0.1:4318",
    prometheus_url: Annotated[
        str, typer.Option(metavar="URL", help="Prometheus, as Grafana reaches it.")
    ] = "http://127.0.0.1:9090",
    token_file: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Where Prometheus will find the server's token."),
    ] = None,
    provisioning: Annotated[
        str, typer.Option(metavar="FOLDER", help="Grafana's provisioning folder, as it sees it.")
    ] = PROVISIONING,
) -> None:
    """Write Grafana's dashboards and data sources, and Prometheus's scrape job and alert rules."""
    files = grafana_files(url, prometheus_url, token_file, provisioning)
    write_files(output, files)
    log.info(
        "wrote %d files. Copy what is in %s into %s, and run Prometheus with --config.file=%s",
        len(files),
        output / "grafana",
        provisioning,
        output / "prometheus" / "prometheus.yml",
    )
