"""Finds the phases of a step in PyTorch, and in the libraries that train with it."""

import inspect
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch.utils.data import get_worker_info

from gputrail.producers.frameworks import torch_calls
from gputrail.producers.frameworks.dynamo import never_compile
from gputrail.producers.frameworks.garbage_collection import watch_collections
from gputrail.producers.frameworks.import_hook import when_imported
from gputrail.producers.frameworks.phases import (
    BACKWARD,
    CHECKPOINT,
    DATA,
    EVALUATION,
    FORWARD,
    IN_LIBRARIES,
    IN_PYTORCH,
    OPTIMIZER,
    PART_OF,
    Phase,
)
from gputrail.producers.frameworks.replacing import replace_everywhere
from gputrail.producers.frameworks.torch_evaluation import Evaluations
from gputrail.producers.warning import warn_once
from gputrail.schemas.native import Range, is_compiling, open_phases

_Function = Callable[..., Any]

_STORAGES = (torch.UntypedStorage, torch.TypedStorage)
_NOT_IN_BACKWARD = -1
# A compiler or an export runs the model, and may save it. The other phases do not ask whether one
# is running, as each call in a hook takes microseconds once a step has emptied the CPU's caches.
_RUN_BY_COMPILERS = FORWARD.open | BACKWARD.open | CHECKPOINT.open

_backward_task = torch._C._current_graph_task_id
_compiler_is_running = torch.compiler.is_compiling
_evaluations = Evaluations()
_has_timed_an_update = False


def _range_of(phase: Phase) -> Range | None:
    """Return the range to open, or None if this call is no phase or the program has its own."""
    if (
        open_phases() & (phase.open | PART_OF[phase])
        or _backward_task() != _NOT_IN_BACKWARD  # which on a GPU runs in another thread
        or (phase.open & _RUN_BY_COMPILERS and _compiler_is_running())
        or get_worker_info() is not None
    ):
        return None
    return phase.range


def _range_of_module(module: Any) -> Range | None:
    if (forward := _range_of(FORWARD)) is None:
        return None
    watch_collections()
    return _range_of(EVALUATION) if _evaluations.includes_call(module) else forward


def _range_of_new_loader() -> Range | None:
    data = _range_of(DATA)
    return _range_of(EVALUATION) if data and _evaluations.includes_new_loader() else data


def _range_of_batch() -> Range | None:
    data = _range_of(DATA)
    return _range_of(EVALUATION) if data and _evaluations.includes_batch() else data


def _range_of_update() -> Range | None:
    global _has_timed_an_update
    named = _range_of(OPTIMIZER)
    _has_timed_an_update |= named is not None
    return named


def _range_around_update() -> Range | None:
    """A program that puts its own range around each update gets no more of that name."""
    return _range_of(OPTIMIZER) if _has_timed_an_update else None


def _timed(find_range: Callable[[], Range | None], function: _Function) -> _Function:
    @wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        # Pickling a tensor, as to send it to another rank, calls torch.save() with its storage.
        if is_compiling() or (args and type(args[0]) in _STORAGES):
            return function(*args, **kwargs)
        named = find_range()
        if named is None:
            return function(*args, **kwargs)
        with named:
            return function(*args, **kwargs)

    return timed


class _Closure:
    """Passes for an optimiser's closure, and keeps the optimiser's range open between its calls.

    Lightning's whole forward and backward pass is in the closure, and is not the optimiser's time.
    """

    def __init__(self, closure: _Function) -> None:
        self.__wrapped__ = closure
        self._open: Range | None = None
        self._is_over = False

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return self.__wrapped__(*args, **kwargs)
        self._end_range()
        loss = self.__wrapped__(*args, **kwargs)
        if not self._is_over and (named := _range_of(OPTIMIZER)) is not None:
            self._open = named.__enter__()
        return loss

    def _end_range(self) -> None:
        named, self._open = self._open, None
        if named is not None:
            named.__exit__(None, None, None)

    def _end_step(self) -> None:
        self._is_over = True
        self._end_range()


def _timed_step(function: _Function) -> _Function:
    @wraps(function)
    def step(*args: Any, **kwargs: Any) -> Any:
        named = None if is_compiling() else _range_of_update()
        if named is None:
            return function(*args, **kwargs)
        if callable(kwargs.get("closure")):
            closure = kwargs["closure"] = _Closure(kwargs["closure"])
        elif len(args) > 1 and callable(args[1]) and _takes_a_closure_first(function):
            closure = _Closure(args[1])
            args = (args[0], closure, *args[2:])
        else:
            with named:
                return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        finally:
            closure._end_step()

    return step


def _takes_a_closure_first(function: _Function) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and code.co_varnames[1:2] == ("closure",)


def _time_inside(hooked_step: Any) -> Any:
    """Time the step() inside PyTorch's wrapper, whose hooks then begin the next step after it.

    The wrapper is changed in place, as a scheduler may hold on to it already.
    """
    code = getattr(hooked_step, "__code__", None)
    if code is not None and "func" in code.co_freevars:
        cell = hooked_step.__closure__[code.co_freevars.index("func")]
        cell.cell_contents = _timed_step(cell.cell_contents)
    return hooked_step


def _time_optimizers() -> None:
    base = torch.optim.Optimizer
    add_hooks = base.profile_hook_step
    wrapper_code = add_hooks(len).__code__

    @wraps(add_hooks)
    def profile_hook_step(function: _Function) -> Any:
        return _time_inside(add_hooks(function))

    base.profile_hook_step = staticmethod(profile_hook_step)
    kinds, steps = [base], set()
    for kind in kinds:
        kinds += kind.__subclasses__()
        step = vars(kind).get("step")
        if getattr(step, "__code__", None) is wrapper_code:
            steps.add(step)
    for step in steps:
        _time_inside(step)


def _tell_torchscript(function: _Function, timed: _Function) -> None:
    builtins = sys.modules.get("torch.jit._builtins")
    if builtins is not None and (operator := builtins._find_builtin(function)):
        builtins._register_builtin(timed, operator)


# What wraps each kind of function in the tables of phases.py.
HOOKS: dict[str, Callable[[_Function], _Function]] = {
    "new loader": partial(_timed, _range_of_new_loader),
    "batch": partial(_timed, _range_of_batch),
    "backward": partial(_timed, partial(_range_of, BACKWARD)),
    "update": _timed_step,
    "around update": partial(_timed, _range_around_update),
    "checkpoint": partial(_timed, partial(_range_of, CHECKPOINT)),
    "evaluation": partial(_timed, partial(_range_of, EVALUATION)),
}


def time_functions(*module_names: str) -> None:
    replaced = {}
    for module_name in module_names:
        module = sys.modules.get(module_name)
        for path, kind in (IN_PYTORCH | IN_LIBRARIES)[module_name].items():
            class_name, _, name = path.rpartition(".")
            owner = getattr(module, class_name, None) if class_name else module
            function = getattr(owner, name, None)
            if function is None:
                missing = f"{module_name} has no {path}, so its calls are in no phase."
                warn_once(f"phase {path}", missing)
                continue
            timed = HOOKS[kind](function)
            setattr(owner, name, timed)
            if not class_name:
                replaced[id(function)] = timed
                _tell_torchscript(function, timed)
    if replaced:
        replace_everywhere(replaced)


def _hide_from_dynamo(_: object) -> None:
    for wrapper in (HOOKS["batch"](len), _timed_step(len), _Closure.__call__):
        never_compile(wrapper, nor_its_callees=False)
    for function in (
        *(_range_of, _range_of_module, _range_of_new_loader, _range_of_batch),
        *(_range_of_update, _range_around_update, _takes_a_closure_first),
        *(_Closure.__init__, _Closure.__getattr__, _Closure._end_range, _Closure._end_step),
    ):
        never_compile(function, nor_its_callees=True)


def install() -> None:
    """Call this once."""
    when_imported("torch._dynamo", _hide_from_dynamo)
    _time_optimizers()
    torch_calls.put_phase_around_calls(_range_of_module)
    time_functions(*IN_PYTORCH)
