"""The real wheels of the compilers, and programs that use them under `gputrail run`."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from gputrail import JitBackendOptimizationTrace
from tests.support.environments import environment

_WHEELS = {
    "numba": ["numba>=0.68,<0.69"],
    "jax": ["jax>=0.10,<0.11"],  # the last for Python 3.11
    "triton": ["triton>=3.9,<3.10"],
    "nvrtc": ["nvidia-cuda-nvrtc>=13,<14", "nvidia-cuda-runtime>=13,<14"],
}


def wheels(name):
    """A folder for PYTHONPATH."""
    install = [sys.executable, "-m", "pip", "install", "--quiet", *_WHEELS[name]]
    return environment(name, lambda folder: [[*install, "--target", folder]])


def link_pydantic(folder):
    """For trace_jit() in another environment of the same Python."""
    for name in ("pydantic", "pydantic_core", "annotated_types", "typing_inspection"):
        (folder / name).symlink_to(Path(find_spec(name).origin).parent)
    return folder


def run_recorded(workspace, source, *folders, **variables):
    """The JSON that the program prints last."""
    variables["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    script = workspace.script(source)
    done = workspace.cli("run", "--", sys.executable, script, **variables)
    assert "gputrail:" not in done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def stored_trace(workspace, compiler):
    """The compiler's one row of `jit_traces`, as the model."""
    fields = JitBackendOptimizationTrace.model_fields
    row = workspace.one(f"select {', '.join(fields)} from jit_traces where compiler = ?", compiler)
    return JitBackendOptimizationTrace(**dict(zip(fields, row, strict=True)))


def agreed_trace(workspace, printed):
    """What trace_jit() gave the program, which the view must give too."""
    trace = JitBackendOptimizationTrace(**printed)
    assert stored_trace(workspace, trace.shared.backend) == trace
    return trace


def stages_of(workspace, name):
    """The names of the children of the first compile span with this name."""
    rows = workspace.sql(
        "select name from spans where parent_span_id = "
        "(select arg_min(span_id, start_ns) from spans where name = ?) order by start_ns",
        name,
    )
    return [name for (name,) in rows]
