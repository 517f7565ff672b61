"""An application that uses the OpenTelemetry SDK, and the family tree of what it stored."""

TRACED = """
from opentelemetry.sdk.trace import TracerProvider
provider = TracerProvider()
provider.add_span_processor(gputrail.SpanProcessor())
tracer = provider.get_tracer("app")
span = tracer.start_as_current_span
"""


def parents(workspace):
    """Each event's parent by name, if that is stored and has the same trace id."""
    rows = workspace.sql(
        """
        select child.name, if(child.parent_span_id is null, null, coalesce(parent.name, '?'))
        from spans child left join spans parent
            on (parent.span_id, parent.trace_id) = (child.parent_span_id, child.trace_id)
        where child.kind not in ('runtime', 'sample', 'gpu_range')
        """
    )
    assert len(dict(rows)) == len(rows), "names must be unique"
    return dict(rows)
