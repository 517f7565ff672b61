"""The application's own OpenTelemetry spans, through the real SDK."""

import json
import re
import signal
import textwrap
import threading

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, TracerProvider

import gputrail
from tests import ROOT
from tests.support.otlp import EPOCH_NS, spans_of
from tests.support.tracing import TRACED, parents


@pytest.fixture
def provider():
    made = TracerProvider(span_limits=SpanLimits(max_span_attributes=2000, max_links=1))
    made.add_span_processor(gputrail.SpanProcessor())
    yield made
    made.shutdown()


def test_a_span_is_stored_with_all_that_it_says(recording, provider):
    state = trace.TraceState([("vendor", "x")])
    remote = trace.SpanContext(0xABC, 2**64 - 1, True, trace.TraceFlags(1), state)
    attributes = {"text": "é" * 3000, "n": -(2**63), "x": 0.5, "on": True, "list": [1, None, 3]}
    span = provider.get_tracer("web", "1.2", "urn:schema", {"tier": 1}).start_span(
        "GET /",
        trace.set_span_in_context(trace.NonRecordingSpan(remote)),
        trace.SpanKind.SERVER,
        attributes | {"gputrail.kind": "heartbeat"},
        [trace.Link(remote), trace.Link(remote, {"why": "batch"})],
        start_time=EPOCH_NS + 1,
    )
    span.add_event("token", {"index": 0}, EPOCH_NS + 2)
    span.set_status(trace.StatusCode.ERROR, "too slow")
    span.end(EPOCH_NS + 4)
    assert provider.force_flush()
    batches = [file.read_bytes() for file in recording.spool.glob("*/*.otlp")]
    assert "GET /" in {found.name for batch in batches for found in spans_of(batch)}

    assert recording.one(
        "select service, kind, name, trace_id, span_id, parent_span_id, start_ns, duration_ns, "
        "span_kind, status, status_message, thread_id from spans"
    ) == (
        *("test", "span", "GET /", f"{0xABC:032x}", f"{span.context.span_id:016x}", "f" * 16),
        *(EPOCH_NS + 1, 3, "server", "error", "too slow", threading.get_native_id()),
    )
    stored = recording.one("select attributes, events, links, scope, otlp_fields from spans")
    shared = {"flags": 0x301, "trace_state": "vendor=x"}
    link = {"trace_id": f"{0xABC:032x}", "span_id": "f" * 16, "attributes": {"why": "batch"}}
    assert list(map(json.loads, stored)) == [
        attributes,
        [{"time_ns": EPOCH_NS + 2, "name": "token", "attributes": {"index": 0}}],
        [link | shared],
        {"name": "web", "version": "1.2", "schema_url": "urn:schema", "attributes": {"tier": 1}},
        shared | {"dropped_attributes_count": 1, "dropped_links_count": 1},
    ]
    assert recording.stored("from losses") == []


def test_a_span_that_is_too_large_is_cut_and_says_so(recording, provider):
    tracer = provider.get_tracer("app")
    given = {
        "fits": {"prompt": "é" * 13_000},
        "long": {"prompt": "€" * 1_000_000, "model": "m"},
        "list": {"tokens": list(range(100_000))},
        "many": {f"key {number}": "v" * 50 for number in range(1500)},
    }
    for name, attributes in given.items():
        tracer.start_span(name, attributes=attributes).end()
    tracer.start_span("n" * 100_000).end()
    rows = recording.sql("select name, attributes, otlp_fields from spans")
    found = {name: json.loads(attributes) for name, attributes, _ in rows}
    cut = {"gputrail.cut": True}
    assert found["fits"] == given["fits"]
    assert found["long"] == {"prompt": "€" * (8192 // 3), "model": "m"} | cut
    assert found["list"] == {"tokens": list(range(2048))} | cut
    assert found["n" * 8192] == cut
    dropped = next(json.loads(fields) for name, _, fields in rows if name == "many")
    assert found["many"].pop("gputrail.cut")
    assert len(found["many"]) + dropped["dropped_attributes_count"] == 1500


def test_a_span_that_cannot_be_read_is_counted_and_not_raised(recording):
    processor = gputrail.SpanProcessor()
    processor.on_end(ReadableSpan("no ids"))
    processor.shutdown()
    assert recording.one("select reason, events from losses") == ("unreadable_span", 1)


def test_it_does_nothing_before_start_or_after_shutdown(workspace, provider):
    span = provider.get_tracer("app").start_as_current_span
    with span("early"):
        assert provider.force_flush()
    with span("begun early"):
        gputrail.start()
        gputrail.mark("joined")
    with span("late"):
        gputrail.mark("before shutdown")
        provider.shutdown()
        with gputrail.range("after shutdown"):
            pass
    assert parents(workspace) == {
        "begun early": None,
        "joined": "begun early",
        "before shutdown": "?",
        "after shutdown": None,
    }


def test_each_span_is_stored_or_counted_when_rings_are_full(workspace):
    flood = """
        gputrail.start()
        processor = gputrail.SpanProcessor()
        large = tracer.start_span("s", attributes={"a": "x" * 20_000})
        large.end()
        for _ in range(999):
            processor.on_end(large)
    """
    workspace.python(TRACED + textwrap.dedent(flood), GPUTRAIL_RING_BYTES="1MB")
    stored = workspace.one("select count(*) from spans where length(attributes->>'a') = 20000")
    lost = dict(workspace.stored("select reason, events from losses"))
    assert lost == ({"ring_full": 1000 - stored} if stored < 1000 else {})


@pytest.mark.parametrize("flush", ["", "gputrail.flush()"], ids=["from rings", "from checkpoint"])
def test_a_killed_process_keeps_its_spans_and_parents(workspace, flush):
    job = f"""
        gputrail.start()
        with gputrail.range("serve"), span("request") as request, gputrail.range("open"):
            print(f"{{request.context.trace_id:032x}}", flush=True)
            with span("queue", attributes={{"a": "x" * 9000}}):
                gputrail.mark("before")
                {flush}
                gputrail.mark("after")
            with gputrail.range("inner"):
                os.kill(os.getpid(), signal.SIGKILL)
    """
    done = workspace.python(TRACED + textwrap.dedent(job), expect=-signal.SIGKILL)
    assert parents(workspace) == {
        **{"serve": None, "open": "?", "queue": "?"},
        **{"before": "queue", "after": "queue", "inner": "open"},
    }
    traces = workspace.stored("select distinct trace_id from spans where name != 'serve'")
    assert traces == [(done.stdout.strip(),)]


def test_a_forked_child_goes_on_in_the_current_span(workspace):
    job = """
        gputrail.start()
        with span("request"), gputrail.range("parent's"):
            if os.fork() == 0:
                with gputrail.range("child's"), span("child's span"):
                    gputrail.mark("child's mark")
                os._exit(0)
            os.wait()
    """
    workspace.python(TRACED + textwrap.dedent(job))
    assert parents(workspace) == {
        "request": None,
        **dict.fromkeys(["parent's", "child's", "child's span"], "request"),
        "child's mark": "child's span",
    }


def test_only_the_processor_loads_opentelemetry_and_it_loads_nothing_heavy(workspace):
    done = workspace.python(
        """
        def loaded(*names):
            print([name for name in names if name in sys.modules])
        gputrail.start(), gputrail.instrument_cupy
        loaded("opentelemetry")
        gputrail.SpanProcessor()
        loaded("opentelemetry", "google.protobuf", "pydantic", "pyarrow")
        """
    )
    assert done.stdout == "[]\n['opentelemetry']\n"


def test_the_manuals_example_runs(workspace):
    page = (ROOT / "docs" / "opentelemetry.md").read_text()
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL))
    assert workspace.python(blocks["python"]).stderr == ""
    assert [row[:2] for row in workspace.sql(blocks["sql"])] == [("POST /generate", "decode")]
