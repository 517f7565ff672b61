"""CuPy: it has no hook, so this wraps the function that all its kernels' source goes through."""

import re
import sys
from functools import partial
from typing import Any

from gputrail.producers.frameworks.jit.compiles import Compile, Stage, open_compile, open_stage
from gputrail.producers.frameworks.jit.guard import around
from gputrail.schemas.models.jit_vocabulary import Phase

_COMPILER = "cupy"
_STAGES = {
    "_preprocess": "preprocess",
    "_compile_using_nvrtc_no_warning": "nvrtc",
    "compile_using_nvcc": "nvcc",
    "compile_using_hipcc": "hipcc",
}
_KERNEL = re.compile(
    r"__global__\s+(?:(?:void|static|__launch_bounds__\s*\([^)]*\))\s*)+(\w+)\s*\("
)
_MAX_NAMES = 3


def _begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Compile:
    source = args[0] if args else kwargs.get("source")
    names = list(kwargs.get("name_expressions") or dict.fromkeys(_KERNEL.findall(str(source))))
    if len(names) > _MAX_NAMES:
        names[_MAX_NAMES:] = ["..."]
    begun = Compile(_COMPILER, ", ".join(map(str, names)) or "(no kernel)")
    begun.target = kwargs.get("backend", "nvrtc")
    return begun


def _end(done: Compile, _: object, error: BaseException | None) -> None:
    if error is None and done.cache_hit is None:
        done.cache_hit = True
    done.end(error)


def _begin_stage(name: str, *call: object) -> Stage | None:
    begun = open_compile(_COMPILER)
    if begun is None:
        return None
    if name == "preprocess":  # of an empty file, for the cache's key
        return Stage(_COMPILER, name, None)
    if open_stage(_COMPILER, "preprocess"):
        return None
    begun.cache_hit = False
    return Stage(_COMPILER, name, Phase.GENERATE_CODE)


def _end_stage(stage: Stage, _: object, error: BaseException | None) -> None:
    stage.end(error)


def attach() -> None:
    module: Any = sys.modules["cupy.cuda.compiler"]
    for function, name in _STAGES.items():
        begin = partial(_begin_stage, name)
        setattr(module, function, around(_COMPILER, getattr(module, function), begin, _end_stage))
    whole = module._compile_module_with_cache
    module._compile_module_with_cache = around(_COMPILER, whole, _begin, _end)
