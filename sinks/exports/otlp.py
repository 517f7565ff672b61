"""Spans as OTLP: one protobuf request, or JSON lines as the Collector's file exporter writes."""

from collections.abc import Iterator

from gputrail.schemas import native
from gputrail.schemas.models.exports import Encoding, Extent
from gputrail.sinks.exports import spans
from gputrail.sinks.query.store import Store


def otlp(store: Store, extent: Extent, encoding: Encoding) -> Iterator[bytes]:
    """Yield the spans that begin in the chosen time, in the order in which they were stored."""
    store.spill_early()
    selected = spans.select_list(spans.COLUMNS)
    rows = store.sql(f"SELECT {selected} FROM _spans WHERE {spans.condition(extent)}")
    total = 0
    for count, columns in spans.batches(rows):
        total += count
        yield from native.export_otlp(count, columns, encoding is Encoding.JSON)
    if total == 0:
        raise spans.nothing_matches(store, "event", extent)
