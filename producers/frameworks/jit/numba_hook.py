"""Numba: a listener on its event bus, which serves any number of them."""

import sys
import threading
from typing import Any

from gputrail.producers.frameworks.jit.compiles import (
    Compile,
    Stage,
    as_reason,
    describe_change,
    open_compile,
    open_stage,
)
from gputrail.producers.frameworks.jit.guard import guarded
from gputrail.schemas.models.jit_vocabulary import Phase

_COMPILER = "numba"

_PHASES = {
    "translate_bytecode": Phase.CAPTURE,
    "nopython_type_inference": Phase.INFER_TYPES,
    "native_lowering": Phase.LOWER,
    "native_parfor_lowering": Phase.LOWER,
    "object_mode_back_end": Phase.LOWER,
    "nopython_backend": Phase.GENERATE_CODE,
    "dead_branch_prune": Phase.OPTIMIZE_IR,
    "inline_inlinables": Phase.OPTIMIZE_IR,
    "inline_overloads": Phase.OPTIMIZE_IR,
    "nopython_rewrites": Phase.OPTIMIZE_IR,
    "parfor_pass": Phase.OPTIMIZE_LOOPS,
    "parfor_fusion_pass": Phase.OPTIMIZE_LOOPS,
}


class _Thread(threading.local):
    locks = 0
    # vectorize and cfunc announce no compile. Theirs lasts from its first pass until the lock goes.
    unannounced: Compile | None = None


_this_thread = _Thread()


def _format_types(types: Any) -> str:
    return f"({', '.join(map(str, types))})"


def _begin_compile(dispatcher: Any, types: Any) -> None:
    if isinstance(dispatcher, sys.modules["numba.core.dispatcher"].LiftedCode):
        found = dispatcher.func_ir
        name = f"{found.func_id.func_qualname} (lifted from line {found.loc.line})"
        begun = Compile(_COMPILER, name, f"{found.loc.filename}:{found.loc.line}")
        begun.is_function = False
    else:
        code = dispatcher.py_func.__code__
        location = f"{code.co_filename}:{code.co_firstlineno}"
        begun = Compile(_COMPILER, dispatcher.py_func.__qualname__, location)
    begun.signature = _format_types(types)
    if begun.is_function and dispatcher.overloads:
        before = _format_types(next(reversed(dispatcher.overloads)))
        begun.recompile_reason = "new_argument_types"
        begun.recompile_detail = describe_change(before, begun.signature)


def _end_compile(done: Compile, dispatcher: Any, error: BaseException | None) -> None:
    if error is not None:
        if not done.is_function:
            done.region_declines.append(as_reason(type(error).__name__))
        return done.end(error)
    result = next(reversed(dispatcher.overloads.values()))
    options = getattr(dispatcher, "targetoptions", {})
    if result.objectmode:
        is_asked_for = options.get("forceobj") or hasattr(dispatcher, "output_types")
        done.fallback = "object_mode"
        done.fallback_reason = "requested" if is_asked_for else "typing_error"
    if not done.is_function:
        done.region_successes = 1
    elif options.get("parallel") and not result.objectmode:
        diagnostics = result.metadata["parfor_diagnostics"]
        done.region_successes = len(diagnostics.initial_parfors) if diagnostics.has_setup else 0
        if not done.region_successes:
            done.region_declines.append("no_parallel_loop")
    return done.end()


def _error_of(event: Any) -> BaseException | None:
    return event._exc_details[1] if event._exc_details else None  # its `is_failed` is backwards


def _on_compile(event: Any) -> None:
    if event.is_start:
        _begin_compile(event.data["dispatcher"], event.data["args"])
    elif (done := open_compile(_COMPILER)) is not None:
        _end_compile(done, event.data["dispatcher"], _error_of(event))


def _on_pass(event: Any) -> None:
    name = event.data["name"].partition(" [")[0]
    if event.is_start:
        if open_compile(_COMPILER) is None:
            if not _this_thread.locks:
                return  # the hook came on in the middle of this compile
            _this_thread.unannounced = Compile(_COMPILER, event.data["qualname"])
            _this_thread.unannounced.is_function = False
        Stage(_COMPILER, name, _PHASES.get(name))
    elif (stage := open_stage(_COMPILER, name)) is not None:
        stage.end(_error_of(event))


def _on_lock(event: Any) -> None:
    _this_thread.locks = max(_this_thread.locks + (1 if event.is_start else -1), 0)
    if not _this_thread.locks and _this_thread.unannounced is not None:
        _this_thread.unannounced.end()
        _this_thread.unannounced = None


def attach() -> None:
    events = sys.modules["numba.core.event"]
    hooks = {"compile": _on_compile, "run_pass": _on_pass, "compiler_lock": _on_lock}
    for kind, hook in hooks.items():
        methods = dict.fromkeys(("on_start", "on_end"), staticmethod(guarded(_COMPILER, hook)))
        events.register(f"numba:{kind}", type("GputrailListener", (events.Listener,), methods)())
