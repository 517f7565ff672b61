"""Turns on PyTorch's hooks: module ranges, automatic steps, allocator gauges and the rest."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from gputrail.producers.frameworks.import_hook import when_imported
from gputrail.producers.warning import warn_once
from gputrail.schemas import native

# Steps and gauges are the process's: they are on while any handle is.
_handles: set["TorchInstrumentation"] = set()
_process_hooks = ExitStack()


class TorchInstrumentation:
    """The handle that instrument_torch() returns. The hooks stay on if it is dropped."""

    def __init__(self) -> None:
        self._remove_ranges: Callable[[], None] | None = None

    def remove(self) -> None:
        """Undo that call. What another call asked for too stays on."""
        if self in _handles:
            _handles.remove(self)
            if self._remove_ranges is not None:
                self._remove_ranges()
            if not _handles:
                _process_hooks.close()
                native.set_source("torch", "the program removed it")


def _hook_process() -> None:
    from gputrail.producers.frameworks.torch_allocator import AllocatorGauges
    from gputrail.producers.frameworks.torch_steps import AutomaticSteps

    with ExitStack() as hooks:
        hooks.callback(AutomaticSteps().remove)
        hooks.callback(AllocatorGauges().remove)
        _process_hooks.push(hooks.pop_all())


def _hook_model(model: object, max_depth: int | None) -> Callable[[], None] | None:
    from gputrail.producers.frameworks.torch_modules import TimedModel

    if isinstance(model, sys.modules["torch"].nn.Module):
        return TimedModel(model, max_depth).remove
    kind = type(model).__qualname__
    warn_once("torch model", f"instrument_torch() takes a torch.nn.Module, so {kind} is not timed.")
    return None


def instrument_torch(model: object = None, *, max_depth: int | None = None) -> TorchInstrumentation:
    """Count a step at each optimiser step, read the CUDA allocator, and time `model`'s modules.

    `max_depth` is how many levels below `model` are timed; by default, all. Trouble gives a
    warning, never an exception.
    """
    handle = TorchInstrumentation()
    if native.is_disabled("torch"):
        native.set_source("torch", "--disable or GPUTRAIL_DISABLE names it")
        return handle
    try:
        if not _handles:
            _hook_process()
        _handles.add(handle)
        native.set_source("torch", None)
        if model is not None:
            handle._remove_ranges = _hook_model(model, max_depth)
    except Exception as error:
        reason = _warn_of(error)
        if not _handles:
            native.set_source("torch", reason)
    return handle


def instrument_phases() -> None:
    """Put a range around each phase of a step, for as long as the process lives. Call this once."""
    if native.is_disabled("phases") or native.is_disabled("torch"):
        native.set_source("phases", "--disable or GPUTRAIL_DISABLE names it, or torch")
        return
    try:
        from gputrail.producers.frameworks import torch_phases

        torch_phases.install()
        native.set_source("phases", None)
    except Exception as error:
        native.set_source("phases", _warn_of(error))


def instrument_collectives() -> None:
    """Follow each process group, for its collectives and for reports of stalls. Call this once."""
    from gputrail.producers.frameworks import torch_collectives, torch_groups

    listeners: list[torch_groups.Listener] = []
    if native.is_disabled("collectives") or native.is_disabled("torch"):
        native.set_source("collectives", "--disable or GPUTRAIL_DISABLE names it, or torch")
    else:
        listeners.append(torch_collectives.track_groups)
    if native.sources().get("stalls") is None and not native.is_disabled("torch"):
        listeners.append(torch_groups.describe_groups)
    if listeners:
        install = partial(torch_groups.install, listeners)
        when_imported("torch.distributed.distributed_c10d", install)


def instrument_library(module_name: str) -> None:
    """Add the phases of a module in phases.IN_LIBRARIES, if PyTorch's own are on."""
    if native.sources().get("phases", "off") is None:
        from gputrail.producers.frameworks import torch_phases

        torch_phases.time_functions(module_name)


def _warn_of(error: Exception) -> str:
    version = getattr(sys.modules.get("torch"), "__version__", "")
    reason = f"cannot hook torch {version}".rstrip() + f": {error!r}"
    warn_once("torch", f"{reason}. The program runs on.")
    return reason
