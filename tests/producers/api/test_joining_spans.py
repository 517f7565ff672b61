"""Which OpenTelemetry span a range, and all else that is recorded, becomes a child of."""

import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from opentelemetry import context, propagate, trace
from opentelemetry.sdk.trace import TracerProvider

import gputrail
from tests.support.tracing import parents


@pytest.fixture
def tracer(recording):
    provider = TracerProvider()
    provider.add_span_processor(gputrail.SpanProcessor())
    yield provider.get_tracer("app")
    provider.shutdown()


def work(name):
    with gputrail.range(name):
        pass


def test_the_nearer_of_the_range_and_the_span_is_the_parent(workspace, tracer):
    span = tracer.start_as_current_span
    with gputrail.range("serve"):
        with span("request"):
            gputrail.mark("arrived")
            with gputrail.range("model"):
                work("prefill")
                with span("retrieve"):
                    work("embed")
                gputrail.register_allocation(1, 8, "cache")
        work("idle")
        with span("next request"):
            work("again")
    work("alone")
    assert parents(workspace) == {
        **dict.fromkeys(["serve", "request", "next request", "alone"]),
        **dict.fromkeys(["arrived", "model", "retrieve"], "request"),
        **dict.fromkeys(["prefill", "cache"], "model"),
        **{"embed": "retrieve", "idle": "serve", "again": "next request"},
    }
    assert "serve/model/embed" in workspace.paths()
    assert workspace.one("select count(distinct trace_id) from spans") == 4


def test_only_a_span_that_is_current_counts(workspace, tracer):
    started = tracer.start_span("started")
    work("beside")
    with trace.use_span(started):
        work("used")
        gputrail.push_range("outlives")
        token = context.attach(context.Context())
        gputrail.mark("in the range alone")
        context.detach(token)
    gputrail.pop_range()
    work("afterwards")
    started.end()
    with trace.use_span(Mock(trace.Span)):
        work("mocked")
    assert parents(workspace) == {
        **dict.fromkeys(["started", "beside", "afterwards", "mocked"]),
        **{"used": "started", "outlives": "started", "in the range alone": "outlives"},
    }


def test_a_remote_parent_and_an_unsampled_span_give_their_ids(workspace, tracer):
    trace_id, span_id = "0" * 16 + "a" * 16, "b" * 16
    token = context.attach(propagate.extract({"traceparent": f"00-{trace_id}-{span_id}-00"}))
    work("remote")
    with tracer.start_as_current_span("unsampled") as unsampled:
        work("inside")
    context.detach(token)
    assert workspace.sql("select name, trace_id, parent_span_id from spans order by 1") == [
        ("inside", trace_id, f"{unsampled.get_span_context().span_id:016x}"),
        ("remote", trace_id, span_id),
    ]


def test_tasks_take_turns_and_inherit(workspace, tracer):
    async def child(name):
        await asyncio.sleep(0)
        work(name)

    async def request(name):
        with tracer.start_as_current_span(name):
            await asyncio.gather(child(f"{name} task"), asyncio.to_thread(work, f"{name} thread"))
            with gputrail.range(f"{name} model"):
                await asyncio.create_task(child(f"{name} layer"))

    async def serve():
        await asyncio.gather(request("a"), request("b"), child("background"))

    with gputrail.range("serve"):
        asyncio.run(serve())
    expected = {"serve": None, "background": "serve"}
    for name in "ab":
        expected |= {f"{name} {part}": name for part in ("task", "thread", "model")}
        expected |= {name: None, f"{name} layer": f"{name} model"}
    assert parents(workspace) == expected


def test_a_thread_has_the_span_only_if_it_is_given_the_context(workspace, tracer):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work, "warm").result()
        with tracer.start_as_current_span("request"):
            pool.submit(contextvars.copy_context().run, work, "given").result()
            pool.submit(work, "not given").result()
    assert parents(workspace) == {
        "given": "request",
        **dict.fromkeys(["warm", "request", "not given"]),
    }
