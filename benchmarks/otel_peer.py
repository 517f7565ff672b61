"""The OpenTelemetry SDK as a peer: its batch processor, and its spans and their encoding."""

import logging
import random
from collections.abc import Sequence

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext

_BATCH_SPANS = 512  # the batch processor's default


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


def sdk_spans(messages: list[bytes]) -> list[ReadableSpan]:
    """The same spans as the SDK would hold them, which is with random ids."""
    resource, scope = Resource.create(), InstrumentationScope("peer")

    def context(trace_id: bytes, span_id: bytes) -> SpanContext:
        ids = random.Random(trace_id).getrandbits(128), random.Random(span_id).getrandbits(64)
        return SpanContext(*ids, is_remote=False)

    return [
        ReadableSpan(
            span.name,
            context(span.trace_id, span.span_id),
            context(span.trace_id, span.parent_span_id) if span.parent_span_id else None,
            resource,
            {pair.key: pair.value.ListFields()[0][1] for pair in span.attributes},
            start_time=span.start_time_unix_nano,
            end_time=span.end_time_unix_nano,
            instrumentation_scope=scope,
        )
        for message in messages
        for batch in ExportTraceServiceRequest.FromString(message).resource_spans
        for section in batch.scope_spans
        for span in section.spans
    ]


def sdk_messages(spans: list[ReadableSpan]) -> list[bytes]:
    batches = (spans[at : at + _BATCH_SPANS] for at in range(0, len(spans), _BATCH_SPANS))
    return [encode_spans(batch).SerializeToString() for batch in batches]
