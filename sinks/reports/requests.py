"""The `requests` report: the queueing, time to first token and decoding of a server's requests."""

from typing import TextIO

import duckdb

from gputrail.schemas.models.reports import Format, Selection
from gputrail.sinks.query import filters
from gputrail.sinks.query.connection import scratch
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.columns import Column, show, start_of
from gputrail.sinks.reports.render import format_duration

_SLOWEST_SHOWN = 10
_NAME = Column("name", start_of("name", 40))
# The heading of each time, and its column in the view.
_TIMES = {
    "duration": "duration_ns",
    "queue": "queue_ns",
    "first token": "first_token_ns",
    "decode": "decode_ns",
}

_HOW_TO_RECORD = (
    "No requests match. Run the server with `gputrail run --otel`, which stores the spans of its "
    "OpenTelemetry tracer provider. `gputrail runs` lists what the store has."
)
_HOW_TO_JOIN = (
    "{:,} call(s) of generate are in no stored request, so their queueing is not known. That needs "
    "`gputrail run --otel`, a sampled span of kind server and, on another thread, a TextStreamer "
    "that the request made or the request's OpenTelemetry context."
)


def print_requests(
    store: Store, selection: Selection, limit: int | None, form: Format, out: TextIO
) -> list[str]:
    """Print the requests, slowest first, and return notes. A table begins with percentiles."""
    rows = f"FROM {filters.view_where('requests', selection)}"
    requests = scratch().from_arrow(store.sql(rows).to_arrow_table())
    slowest = requests.order("duration_ns DESC NULLS LAST, start_ns, span_id")
    if form is not Format.TABLE:
        show(slowest.limit(limit) if limit else slowest, [], out, form)
    elif len(requests):
        _print_percentiles(requests, out)
        print("\nSlowest requests", file=out)
        times = [Column(name, column, format_duration) for name, column in _TIMES.items()]
        tokens = Column("tokens", "tokens", "{:,}".format)
        columns = [Column("trace", "trace_id"), _NAME, *times, tokens]
        show(slowest.limit(limit or _SLOWEST_SHOWN), columns, out)
    if not len(requests):
        return [_HOW_TO_RECORD]
    alone = len(requests.filter("name = 'generate' AND queue_ns IS NULL"))
    return [_HOW_TO_JOIN.format(alone)] if alone else []


def _print_percentiles(requests: duckdb.DuckDBPyRelation, out: TextIO) -> None:
    """A row for each name and time. Its count leaves out the requests where that is not known."""
    measures = ", ".join(
        f"{{'place': {place}, 'measure': '{name}', 'ns': {column}}}"
        for place, (name, column) in enumerate(_TIMES.items())
    )
    times = requests.project(f"service, version, name, unnest([{measures}], recursive := true)")
    summary = times.filter("ns IS NOT NULL").aggregate(
        """service, version, name, place, measure, count(*) AS known, max(ns) AS longest,
           quantile_disc(ns, 0.5) AS p50, quantile_disc(ns, 0.9) AS p90,
           quantile_disc(ns, 0.99) AS p99""",
        "service, version, name, place, measure",
    )
    summary = summary.order("service, version, name, place")
    columns = [Column("service", "service"), Column("version", "version"), _NAME]
    columns += [Column("time", "measure"), Column("requests", "known", "{:,}".format)]
    columns += [Column(name, name, format_duration) for name in ("p50", "p90", "p99")]
    show(summary, [*columns, Column("max", "longest", format_duration)], out)
