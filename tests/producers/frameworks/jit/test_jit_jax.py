import sys

import pytest

from tests.support.jit_env import agreed_trace, run_recorded, stages_of, wheels

pytestmark = pytest.mark.heavy

PROGRAM = """
    import json, logging
    import jax, jax.numpy as jnp, numpy as np

    class Lines(logging.Handler):
        seen = []
        def emit(self, record): self.seen.append(record.getMessage())
    logging.getLogger("jax").addHandler(Lines())
    jax.config.update("jax_log_compiles", True)
    jax.monitoring.clear_event_listeners()
    heard = []
    jax.monitoring.register_event_time_span_listener(lambda event, *_, **__: heard.append(event))

    def wave(x): return jnp.sin(x) * 2
    def branching(x): return x if x else -x
    def shaped(x): return x
    def ahead(x): return x + 1

    with gputrail.trace_jit("jax") as trace:
        compiled = jax.jit(wave)
        for size in (3, 3, 4):
            gputrail.step()
            with gputrail.range("call"): compiled(np.ones(size))
        jax.jit(wave)(np.ones(4))  # which finds the code that there is
        gputrail.step()
        try: raise KeyError("an error that is being handled is not the compile's")
        except KeyError:
            for _ in range(2): jax.jit(lambda x: x * 3)(np.ones(1))
        with gputrail.range("shapes"): jax.jit(shaped).trace(np.ones(7))
        lowered = jax.jit(ahead).lower(np.ones(2))
        with gputrail.range("later"): lowered.compile()
        try: jax.jit(branching)(1)
        except jax.errors.TracerBoolConversionError: pass
    print(json.dumps({
        "trace": trace.model_dump(),
        "logged": sum(line.startswith("Finished XLA compilation") for line in Lines.seen),
        "heard": heard.count("/jax/core/compile/backend_compile_duration"),
        "hlo": lowered.as_text(debug_info=True),
    }))
"""


def test_counts_are_jaxs_own(workspace):
    own = run_recorded(workspace, PROGRAM, wheels("jax"), JAX_PLATFORMS="cpu")
    trace = agreed_trace(workspace, own["trace"])
    assert trace.function_successes == own["logged"] == own["heard"] == 5
    assert trace.function_attempts == 6
    assert trace.declines == "functions[tracer_bool_conversion_error=1]"
    assert trace.execution == "functions deopts=2"
    assert "producers/frameworks/jit" not in own["hlo"]
    assert stages_of(workspace, "jax: wave") == [
        "jax.jaxpr_trace",
        "jax.jaxpr_to_mlir_module",
        "jax.backend_compile",
    ]
    assert workspace.sql(
        "select function, step, path, is_attempt, recompile_reason from jit_compiles "
        "order by start_ns"
    ) == [
        ("wave", 1, "call", True, None),
        ("wave", 3, "call", True, "new_argument_types"),
        ("<lambda>", 4, "", True, None),
        ("<lambda>", 4, "", True, "same_argument_types"),
        ("shaped", 4, "shapes", False, None),
        *[("ahead", 4, "", False, None)] * 2,
        ("ahead", 4, "later", True, None),
        ("branching", 4, "", True, None),
    ]
    detail = workspace.one("select detail from jit_reasons where function = 'wave'")
    assert detail == "(float32[4]) after (float32[3])"


def test_the_cache_on_disk_serves_a_program_with_and_without_the_hook_alike(workspace):
    source = """
        import jax, numpy as np
        print(jax.jit(lambda x: x * 3)(np.ones(1)).item())
    """
    variables = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(workspace.folder / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    workspace.run([sys.executable, workspace.script(source)], PYTHONPATH=wheels("jax"), **variables)
    assert run_recorded(workspace, source, wheels("jax"), **variables) == 3
    assert workspace.sql("select cache_hit from jit_compiles") == [(True,)]
