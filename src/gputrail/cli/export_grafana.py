"""`gputrail export grafana`. Unlike the other exports, it reads no store."""

import logging
from pathlib import Path

import click

from gputrail.sinks.exports.grafana.files import PROVISIONING, grafana_files, write_files

log = logging.getLogger(__name__)


@click.option(
    "--output",
    "-o",
    type=Path,
    metavar="FOLDER",
    default=Path("gputrail-grafana"),
    help="The folder to write into.",
)
@click.option(
    "--url",
    default="http://127.0.0.1:4318",
    help="`gputrail serve`, as Grafana and Prometheus reach it.",
)
@click.option(
    "--prometheus-url",
    metavar="URL",
    default="http://127.0.0.1:9090",
    help="Prometheus, as Grafana reaches it.",
)
@click.option("--token-file", metavar="FILE", help="Where Prometheus will find the server's token.")
@click.option(
    "--provisioning",
    metavar="FOLDER",
    default=PROVISIONING,
    help="Grafana's provisioning folder, as it sees it.",
)
def grafana(
    output: Path, url: str, prometheus_url: str, token_file: str | None, provisioning: str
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
