"""What the span processor adds to an OpenTelemetry span, and to a range inside one."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opentelemetry import context
from opentelemetry.sdk.trace import TracerProvider

import gputrail
from benchmarks.harness import Row, in_fresh_process, stored_and_lost
from benchmarks.otel_peer import batching_provider

ROUNDS = 21
SPANS = 1000
RANGES = 20_000
ATTRIBUTES = {"http.request.method": "POST", "url.path": "/generate", "tokens": 512, "hit": True}


def _ns_each(make: Callable[..., Any], count: int) -> float:
    began = time.thread_time_ns()
    for _ in range(count):
        with make("n"):
            pass
    return (time.thread_time_ns() - began) / count


def _span_ns(provider: TracerProvider) -> float:
    span = provider.get_tracer("app").start_as_current_span
    return _ns_each(lambda name: span(name, attributes=ATTRIBUTES), SPANS)


def _measure(folder: Path) -> dict[str, float]:
    assert gputrail.start(spool=folder / "spool")
    batching, _ = batching_provider()
    methods = vars(context._RUNTIME_CONTEXT)
    without, wrapped = dict(methods), {}
    samples: dict[str, list[float]] = defaultdict(list)
    for _ in range(ROUNDS):  # in turns, so that all see the same machine
        samples["bare"].append(_span_ns(TracerProvider()))
        samples["batch"].append(_span_ns(batching))
        batching.force_flush()
        samples["range"].append(_ns_each(gputrail.range, RANGES))

        ours = TracerProvider(shutdown_on_exit=False)
        methods.update(wrapped)
        ours.add_span_processor(gputrail.SpanProcessor())
        samples["ours"].append(_span_ns(ours))
        with ours.get_tracer("app").start_as_current_span("request"):
            samples["joined"].append(_ns_each(gputrail.range, RANGES))
        ours.shutdown()
        # The processor's wrappers outlive it, and must not be charged to the peers.
        wrapped |= {name: methods.pop(name) for name in methods.keys() - without.keys()}
        gputrail.flush()
    gputrail.stop()
    return {name: statistics.median(values) for name, values in samples.items()}


def run(folder: Path) -> list[Row]:
    ns = in_fresh_process(_measure, folder)
    whole = stored_and_lost(folder) == (ROUNDS * (2 * RANGES + SPANS + 1), 0)
    losses = "" if whole else " (LOSSES)"
    return [
        Row(
            "OTel span, through SpanProcessor",
            f"{ns['ours']:,.0f} ns{losses}",
            f"no processor: {ns['bare']:,.0f} ns; the SDK's batching one: {ns['batch']:,.0f} ns",
            f"adds {ns['ours'] - ns['bare']:,.0f} ns",
        ),
        Row(
            "  a range inside it",
            f"{ns['joined']:.0f} ns{losses}",
            f"no processor: {ns['range']:.0f} ns",
            f"adds {ns['joined'] - ns['range']:.0f} ns",
        ),
    ]
