"""JAX: listeners on `jax.monitoring`, which times tracing, lowering and XLA's compile apart.

Nothing of JAX's compiler is wrapped, as a frame of ours would become a source location in the
program's HLO. So the stages of one call are joined by that call's frame, and what JAX's events do
not say of a function is read from the frame that traces it.
"""

import sys
from collections.abc import Callable, Iterator
from functools import wraps
from time import monotonic_ns
from types import FrameType
from typing import Any

from gputrail.producers.frameworks.jit.compiles import (
    MAX_SIGNATURE_CHARACTERS,
    Compile,
    LastSeen,
    Stage,
    describe_change,
    open_compile,
    open_stage,
)
from gputrail.producers.frameworks.jit.guard import guarded
from gputrail.schemas.models.jit_vocabulary import Phase

_COMPILER = "jax"
_TRACE, _LOWER, _XLA = "jaxpr_trace", "jaxpr_to_mlir_module", "backend_compile"
_PHASES = {_TRACE: Phase.CAPTURE, _LOWER: Phase.LOWER, _XLA: Phase.GENERATE_CODE}
_STAGES = {f"/jax/core/compile/{name}_duration": name for name in _PHASES}
_CACHE_EVENTS = {
    "/jax/compilation_cache/compile_requests_use_cache": False,
    "/jax/compilation_cache/cache_hits": True,
}
_CALLS = ("cache_miss", "_pjit_call_impl_python")  # these compile what they trace and lower
_WAITING = "<gputrail>"

_compiled = LastSeen()


class _JaxCompile(Compile):
    def __init__(self, function: str) -> None:
        super().__init__(_COMPILER, function)
        self.waiting: list[tuple[Stage, int]] = []  # with their ends
        self.handled_error_id = id(sys.exception())


def _jax_frames() -> Iterator[FrameType]:
    """Yield the stack's frames from the event outwards, up to the program's own code."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("gputrail.", "jax.")):
        yield frame
        frame = frame.f_back


def _locals_of_the_call() -> dict[str, Any] | None:
    frames = [frame for frame in _jax_frames() if frame.f_code.co_name in _CALLS]
    frames.sort(key=lambda frame: _CALLS.index(frame.f_code.co_name))
    return frames[0].f_locals if frames else None


def _describe_function(begun: Compile) -> None:
    for frame in _jax_frames():
        if "dbg" in frame.f_code.co_varnames and "avals" in frame.f_code.co_varnames:
            known = frame.f_locals
            begun.location = str(known["dbg"].func_src_info).partition(" at ")[2] or None
            begun.signature = f"({', '.join(aval.str_short() for aval in known['avals'])})"
            return


def _on_begin(event: str, _: float, fun_name: str = "", **others: object) -> None:
    if (name := _STAGES.get(event)) is None:
        return
    call = _locals_of_the_call()
    begun = None if call is None or name == _TRACE else call.get(_WAITING)
    if call is not None and begun is not None:
        call[_WAITING] = None
        begun.resume()
    else:
        is_wrapped = name != _TRACE and fun_name.startswith("jit(")
        begun = _JaxCompile(fun_name[4:-1] if is_wrapped else fun_name)
        if name == _TRACE:
            _describe_function(begun)
    Stage(_COMPILER, name, _PHASES[name])


def _on_end(event: str, *times: float, **others: object) -> None:
    name, done = _STAGES.get(event, ""), open_compile(_COMPILER)
    if (stage := open_stage(_COMPILER, name)) is None or not isinstance(done, _JaxCompile):
        return
    error = sys.exception() if id(sys.exception()) != done.handled_error_id else None
    call = None if error is not None or name == _XLA else _locals_of_the_call()
    if call is not None:
        # If the call ends here, JAX had the code already, and this goes with the call's frame.
        done.waiting.append((stage, monotonic_ns()))
        stage.suspend()
        done.suspend()
        call[_WAITING] = done
        return
    stage.end(error)
    end_ns = monotonic_ns()
    for earlier, earlier_end_ns in done.waiting:
        earlier.resume()
        earlier.end(end_ns=earlier_end_ns)
    done.waiting.clear()
    done.is_function = name == _XLA or error is not None
    if done.is_function and done.signature is not None:
        _compare_with_the_last(done, done.signature, error)
    done.end(error, end_ns)


def _compare_with_the_last(done: Compile, signature: str, error: BaseException | None) -> None:
    """Match functions by source line, as programs often jit a new closure each step."""
    key, digest = (done.function, done.location), str(hash(signature))
    kept = signature[:MAX_SIGNATURE_CHARACTERS]
    if done.location is not None and (before := _compiled.get(key)):
        if before[0] == digest:
            done.recompile_reason = "same_argument_types"
            done.recompile_detail = "a new static argument, function object or setting"
        else:
            done.recompile_reason = "new_argument_types"
            done.recompile_detail = describe_change(before[1], kept)
    if error is None:
        _compiled.note(key, (digest, kept))


def _on_event(event: str, **others: object) -> None:
    if event in _CACHE_EVENTS and (begun := open_compile(_COMPILER)) is not None:
        begun.cache_hit = _CACHE_EVENTS[event]


_LISTENERS: dict[str, Callable[..., None]] = {
    "scalar": guarded(_COMPILER, _on_begin),
    "event_time_span": guarded(_COMPILER, _on_end),
    "event": guarded(_COMPILER, _on_event),
}


def _listen() -> None:
    monitoring = sys.modules["jax._src.monitoring"]
    for kind, listener in _LISTENERS.items():
        if listener not in getattr(monitoring, f"get_{kind}_listeners")():
            getattr(monitoring, f"register_{kind}_listener")(listener)


def attach() -> None:
    _listen()
    public: Any = sys.modules["jax.monitoring"]
    clear, listen_again = public.clear_event_listeners, guarded(_COMPILER, _listen)

    @wraps(clear)
    def clear_the_programs_listeners() -> None:
        clear()
        listen_again()

    public.clear_event_listeners = clear_the_programs_listeners
