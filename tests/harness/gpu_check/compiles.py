"""Kernels that are compiled by being launched, which takes a GPU."""

import os

import cupy
import torch
import triton
import triton.language as tl

import gputrail


@triton.jit
def double(values, BLOCK: tl.constexpr):
    at = values + tl.arange(0, BLOCK)
    tl.store(at, tl.load(at) * 2)


def compile_and_launch():
    """Each range, the start of the names of its compile spans, and the library's count of them."""
    compiled, heard, values = [], [], torch.ones(64, device="cuda")
    triton.knobs.runtime.jit_post_compile_hook = lambda **facts: compiled.append(facts["key"])
    with gputrail.range("triton"):
        for block in (16, 16, 32):
            double[(1,)](values, BLOCK=block)
    launches_that_compiled = len(compiled)
    assert values[0].item() == 8

    with gputrail.range("cupy"):
        array = cupy.arange(8, dtype=cupy.float32) * 2
        source = 'extern "C" __global__ void halve(float* x) { x[threadIdx.x] /= 2; }'
        cupy.RawKernel(source, "halve")((1,), (8,), (array,))
        assert array.sum().item() == 28
    cubins = [name for name in os.listdir(os.environ["CUPY_CACHE_DIR"]) if name.endswith(".cubin")]

    triton.knobs.compilation.listener = lambda **facts: heard.append(facts["cache_hit"])
    with gputrail.range("inductor"):
        torch.compile(lambda x: x.sin() + 1)(values)
    frames = torch._dynamo.utils.counters["frames"]["total"]
    return {
        "expected": [
            ("triton", "triton: ", launches_that_compiled),
            ("triton", "triton.cubin", launches_that_compiled),
            ("cupy", "cupy.nvrtc", len(cubins)),
            ("inductor", "torch.compile: ", frames),
            ("inductor", "triton: ", len(heard)),
        ]
    }
