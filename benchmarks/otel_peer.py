"""The OpenTelemetry SDK as a peer: its batch processor, and an exporter that only counts."""

import logging
from collections.abc import Sequence

from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult


class CountingExporter(SpanExporter):
    exported = 0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self.exported += len(spans)
        return SpanExportResult.SUCCESS


def batching_provider() -> tuple[TracerProvider, CountingExporter]:
    logging.getLogger("opentelemetry").setLevel(logging.ERROR)  # logging a full queue would slow it
    provider, exporter = TracerProvider(), CountingExporter()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider, exporter
