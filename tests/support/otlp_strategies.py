"""Hypothesis strategies for any valid OTLP trace request."""

from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1 import common_pb2 as common
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1 import trace_pb2 as trace

text = st.text(max_size=12)
uint32 = st.integers(0, 2**32 - 1)
times = st.integers(0, 2**64 - 1) | st.integers(10**18, 10**18 + 1000)
trace_ids = st.just(b"") | st.binary(min_size=16, max_size=16)
span_ids = st.just(b"") | st.binary(min_size=8, max_size=8)


def _attributes(values):
    keys = text.filter(lambda key: not key.startswith(("gputrail.", "thread.")))
    pairs = st.builds(common.KeyValue, key=keys, value=values)
    return st.lists(pairs, max_size=3, unique_by=lambda pair: pair.key)


_values = st.recursive(
    st.one_of(
        st.builds(common.AnyValue),
        st.builds(common.AnyValue, string_value=text),
        st.builds(common.AnyValue, bool_value=st.booleans()),
        st.builds(common.AnyValue, int_value=st.integers(-(2**63), 2**63 - 1)),
        st.builds(common.AnyValue, double_value=st.floats()),
        st.builds(common.AnyValue, bytes_value=st.binary(max_size=7)),
    ),
    lambda inner: (
        st.builds(
            common.AnyValue,
            array_value=st.builds(common.ArrayValue, values=st.lists(inner, max_size=3)),
        )
        | st.builds(
            common.AnyValue, kvlist_value=st.builds(common.KeyValueList, values=_attributes(inner))
        )
    ),
    max_leaves=4,
)
attributes = _attributes(_values)

_events = st.builds(
    trace.Span.Event,
    time_unix_nano=times,
    name=text,
    attributes=attributes,
    dropped_attributes_count=uint32,
)
_links = st.builds(
    trace.Span.Link,
    trace_id=trace_ids,
    span_id=span_ids,
    trace_state=text,
    attributes=attributes,
    dropped_attributes_count=uint32,
    flags=uint32,
)
_spans = st.builds(
    trace.Span,
    trace_id=trace_ids,
    span_id=span_ids,
    parent_span_id=span_ids,
    trace_state=text,
    flags=uint32,
    name=text,
    kind=st.integers(0, 7),
    start_time_unix_nano=times,
    end_time_unix_nano=times,
    attributes=attributes,
    events=st.lists(_events, max_size=2),
    links=st.lists(_links, max_size=2),
    dropped_attributes_count=uint32,
    dropped_events_count=uint32,
    dropped_links_count=uint32,
    status=st.none() | st.builds(trace.Status, message=text, code=st.integers(0, 3)),
)
_scopes = st.builds(
    trace.ScopeSpans,
    scope=st.none()
    | st.builds(common.InstrumentationScope, name=text, version=text, attributes=attributes),
    spans=st.lists(_spans, max_size=3),
    schema_url=text,
)
_batches = st.builds(
    trace.ResourceSpans,
    resource=st.none() | st.builds(Resource, attributes=attributes),
    scope_spans=st.lists(_scopes, min_size=1, max_size=2),
    schema_url=text,
)
requests = st.builds(
    ExportTraceServiceRequest, resource_spans=st.lists(_batches, min_size=1, max_size=2)
)
