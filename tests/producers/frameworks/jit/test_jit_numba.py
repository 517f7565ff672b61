import pytest

from tests.support.jit_env import agreed_trace, run_recorded, stages_of, wheels

pytestmark = pytest.mark.heavy

PROGRAM = """
    import json, warnings
    import numba, numpy as np
    from numba.core import event

    @numba.njit
    def add(a, b): return a + b

    @numba.njit
    def mistyped(a): return a + "text"

    @numba.njit(parallel=True)
    def total(values):
        found = 0.0
        for i in numba.prange(len(values)): found += add(values[i], 1.0)
        return found

    @numba.njit(parallel=True)
    def serial(a): return a

    @numba.jit(forceobj=True)
    def lifting(count):
        unknown, found = object(), 0
        for i in range(count): found += i
        return found

    with gputrail.trace_jit("numba") as trace, event.install_recorder("numba:compile") as compiles:
        with event.install_recorder("numba:run_pass") as passes:
            gputrail.step()
            with gputrail.range("first"): results = [add(1, 2), add(3, 4)]
            gputrail.step()
            results += [add(1.5, 2), total(np.ones(3)), lifting(4)]
            try: mistyped(1)
            except numba.TypingError as error: results.append(type(error).__name__)
            with warnings.catch_warnings(record=True) as warned: serial(1)
            results.append(numba.vectorize(["f8(f8)"])(lambda x: x + 1)(1.0))
        trace.outcome.output = str(results[0])

    ended = [e for _, e in compiles.buffer if e.is_end and hasattr(e.data["dispatcher"], "stats")]
    dispatchers = {e.data["dispatcher"] for e in ended}
    print(json.dumps({
        "trace": trace.model_dump(),
        "results": results,
        "attempts": sum(sum(d.stats.cache_misses.values()) for d in dispatchers),
        "successes": sum(len(d.signatures) for d in dispatchers),
        "recompiles": sum(max(len(d.signatures) - 1, 0) for d in dispatchers),
        "passes": len(passes.buffer) // 2,
        "warned": [w.category.__name__ for w in warned],
    }))
"""


def test_counts_are_numbas_own(workspace):
    own = run_recorded(workspace, PROGRAM, wheels("numba"))
    trace = agreed_trace(workspace, own["trace"])
    assert own["results"] == [3, 7, 3.5, 6.0, 6, "TypingError", 2.0]
    assert trace.function_attempts == own["attempts"] == own["successes"] + 1
    assert trace.function_successes == own["successes"]
    assert trace.execution == f"functions deopts={own['recompiles']}"
    assert sum(stage.runs for stage in trace.native.lowering_stages) == own["passes"]
    assert own["warned"] == ["NumbaPerformanceWarning"]
    assert (trace.region_attempts, trace.region_successes) == (3, 2)
    assert trace.declines == "functions[typing_error=1]; loops[no_parallel_loop=1]"
    assert [(f.to, f.reason, f.count) for f in trace.shared.fallbacks] == [
        ("object_mode", "requested", 1)
    ]
    assert trace.shared.lowering_stages == ["capture", "infer_types", "lower", "generate_code"]
    assert trace.shared.optimizer_stages == ["optimize_ir", "optimize_loops"]
    assert trace.outcome.output == "3"

    assert workspace.sql(
        "select step, path, signature, recompile_reason from jit_compiles where function = 'add' "
        "order by start_ns"
    ) == [
        (1, "first", "(int64, int64)", None),
        (2, "", "(float64, int64)", "new_argument_types"),
        (2, "", "(float64, float64)", "new_argument_types"),
    ]
    assert "numba.nopython_type_inference" in stages_of(workspace, "numba: add")
    assert workspace.one("select compile_ns < total_ns from jit_functions where function = 'total'")
    assert workspace.one("select is_attempt from jit_compiles where function = '<lambda>'") is False
    assert "jit_numba" in workspace.one("select sources from processes")
