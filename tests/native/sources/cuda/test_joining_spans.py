"""GPU work in the application's OpenTelemetry spans. Each launch is made without the GIL."""

import textwrap

from tests.support.tracing import TRACED, parents


def test_kernels_nvtx_and_stream_time_join_the_request(workspace, on_gpu):
    job = """
        import asyncio, contextvars, nvtx
        from concurrent.futures import ThreadPoolExecutor
        from opentelemetry import context, trace
        autograd = ThreadPoolExecutor(1, initializer=gpu.name_thread, initargs=["pt_autograd_0"])

        async def request(name):
            with span(name):
                await asyncio.sleep(0)
                gpu.launch(name + " kernel")
                await asyncio.sleep(0)
            gpu.launch(name + " after")
        async def main():
            await asyncio.gather(request("a"), request("b"))

        with gputrail.range("serve"):
            with span("request"):
                late = gpu.call()
                autograd.submit(gpu.launch, "gradient").result()
                with nvtx.annotate("native"), gputrail.range("model", stream=gpu.Stream()):
                    gpu.launch("gemm")
            gpu.report(late, "reported late")
            asyncio.run(main())

        # A context that dies with a span attached leaves nothing for the next at its address.
        abandoned = trace.set_span_in_context(tracer.start_span("abandoned"))
        for _ in range(200):
            contextvars.Context().run(context.attach, abandoned)
        contextvars.Context().run(gpu.launch, "fresh")
    """
    on_gpu(TRACED + textwrap.dedent(job))
    assert parents(workspace) == {
        **dict.fromkeys(["serve", "request", "a", "b", "fresh"]),
        **dict.fromkeys(["reported late", "gradient", "native"], "request"),
        **{"model": "native", "gemm": "model", "a kernel": "a", "b kernel": "b"},
        **{"a after": "serve", "b after": "serve"},
    }
    assert workspace.stored(
        "select list(distinct kind order by kind) from spans "
        "where trace_id = (select trace_id from spans where name = 'request')"
    ) == [(["gpu_range", "kernel", "range", "runtime", "span"],)]
