"""Real Triton and real CuPy with NVRTC, compiling for a GPU that is named but not there."""

import pytest

from tests.support.cupy_env import cupy_packages
from tests.support.jit_env import agreed_trace, run_recorded, stages_of, wheels
from tests.support.torch_env import PROGRAMS

pytestmark = pytest.mark.heavy

TRITON = """
    import json
    import triton, triton.language as tl
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def double(values, BLOCK: tl.constexpr):
        at = values + tl.arange(0, BLOCK)
        tl.store(at, tl.load(at) * 2)

    def build(block=16, values="*fp32", **options):
        signature = {"values": values, "BLOCK": "constexpr"}
        source = triton.compiler.ASTSource(double, signature, {"BLOCK": block})
        return triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)

    heard, found = [], triton.knobs.compilation.listener
    def listen(*, times, cache_hit, **others):
        heard.append([cache_hit, dict(times.lowering_stages)])
    def listen_and_pass_on(**facts):
        listen(**facts), found(**facts)

    with gputrail.trace_jit("triton") as trace:
        triton.knobs.compilation.listener = listen
        with gputrail.range("build"): cubin = build().asm["cubin"]
        triton.knobs.compilation.listener = listen_and_pass_on
        build(), build(32), build(32, "*fp16"), build(32, "*fp16", num_warps=2)
        try: build(3)
        except triton.CompilationError: pass
    print(json.dumps({"trace": trace.model_dump(), "heard": heard, "cubin": len(cubin)}))
"""

CUPY = """
    import json, no_gpu, cupy
    from cupy.cuda import compiler

    def build(source, **more):  # to IR, as to load a module takes a GPU
        return compiler._compile_module_with_cache(source, arch="90", to_ltoir=True, **more)

    twice = 'extern "C" __global__ void __launch_bounds__(32) twice(float* x) { *x *= 2; }'
    with gputrail.trace_jit("cupy") as trace:
        with gputrail.range("build"): sizes = [len(build(twice)), len(build(twice))]
        build("template <class T> __global__ void fill(T* x) {}", name_expressions=["fill<int>"])
        try: build("__global__ void broken() { undeclared = 1; }")
        except compiler.CompileException: pass
        compiler._get_arch = lambda: "90"
        try: cupy.RawKernel("__global__ void raw() { undeclared = 1; }", "raw").compile()
        except compiler.CompileException: pass
    print(json.dumps({"trace": trace.model_dump(), "sizes": sizes}))
"""


def test_tritons_compiles_are_those_that_the_programs_own_listener_hears(workspace):
    cache = str(workspace.folder / "cache")
    own = run_recorded(workspace, TRITON, wheels("triton"), TRITON_CACHE_DIR=cache)
    trace = agreed_trace(workspace, own["trace"])
    assert own["cubin"] > 0
    assert (trace.function_attempts, trace.function_successes) == (6, len(own["heard"]))
    assert trace.declines == "functions[compilation_error=1]"
    assert workspace.sql(
        "select cache_hit, recompile_reason from jit_compiles order by start_ns"
    ) == [
        (False, None),
        (True, "same_arguments"),
        (False, "new_constants"),
        (False, "new_argument_types"),
        (False, "new_options"),
        (None, None),
    ]
    assert [hit for hit, _ in own["heard"]] == [False, True, False, False, False]
    lowering = own["heard"][0][1]
    assert stages_of(workspace, "triton: double") == [
        f"triton.{name}" for name in ("ir_initialization", *lowering, "store_results")
    ]
    times = {stage.name: stage.self_ns for stage in trace.native.lowering_stages}
    assert times["cubin"] == 1000 * sum(stages.get("cubin", 0) for _, stages in own["heard"])
    assert trace.shared.optimizer_stages == []
    assert workspace.one("select target from jit_compiles where path = 'build'") == "cuda:90"


def test_cupys_compiles_are_the_files_in_its_cache(workspace):
    cache = workspace.folder / "cache"
    folders = cupy_packages(), wheels("nvrtc"), PROGRAMS
    libraries = str(wheels("nvrtc") / "nvidia" / "cu13" / "lib")
    own = run_recorded(
        workspace, CUPY, *folders, CUPY_CACHE_DIR=str(cache), LD_LIBRARY_PATH=libraries
    )
    trace = agreed_trace(workspace, own["trace"])
    assert own["sizes"][0] == own["sizes"][1] > 0
    assert workspace.sql(
        "select function, path, cache_hit, decline_reason from jit_compiles order by start_ns"
    ) == [
        ("twice", "build", False, None),
        ("twice", "build", True, None),
        ("fill<int>", "", False, None),
        ("broken", "", False, "compile_exception"),
        ("raw", "", False, "compile_exception"),
    ]
    assert len(list(cache.glob("*.ltoir"))) == trace.function_successes - 1
    assert stages_of(workspace, "cupy: twice") == ["cupy.preprocess", "cupy.nvrtc"]
    assert trace.execution == ""
