"""Puts a range around each call of a model's modules.

It wraps nn.Module.__call__ and keeps its table to itself. Forward hooks would be pickled and copied
with the model, be traced by torch.compile, and switch off the transformer layers' fast path.
"""

import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from gputrail.producers.frameworks.dynamo import never_compile
from gputrail.producers.frameworks.import_hook import when_imported
from gputrail.schemas import native
from gputrail.schemas.native import Range, is_compiling

_NEVER_CALLED = (torch.nn.ModuleList, torch.nn.ModuleDict)

_ranges: dict[int, Range | None] = {}  # by the module's id
_models: list["TimedModel"] = []
_plain_call = torch.nn.Module.__call__
_wrapped = False


@functools.wraps(_plain_call)
def _timed_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_compiling() or (named := _ranges.get(id(self))) is None:
        return _plain_call(self, *args, **kwargs)
    with named:
        return _plain_call(self, *args, **kwargs)


def _hide_from_dynamo(_: object) -> None:
    never_compile(_timed_call, nor_its_callees=False)
    # Dynamo goes straight to forward() if it knows __call__, which compiles sooner.
    modules = sys.modules.get("torch._dynamo.variables.nn_module")
    if getattr(modules, "unpatched_nn_module_call", None) in (_plain_call, _timed_call):
        vars(modules)["unpatched_nn_module_call"] = _timed_call if _wrapped else _plain_call


def _wrap_calls(wanted: bool) -> None:
    global _plain_call, _wrapped
    current = torch.nn.Module.__call__
    if wanted and not _wrapped:
        if current is not _timed_call:  # which a tracer may have put back
            _plain_call = current
        torch.nn.Module.__call__, _wrapped = _timed_call, True
    elif not wanted and current is _timed_call:  # or else another library has wrapped ours
        torch.nn.Module.__call__, _wrapped = _plain_call, False
    when_imported("torch._dynamo", _hide_from_dynamo)


def _compiled_original(module: Any) -> Any:
    """Return the module that torch.compile() wrapped in this one, or None."""
    return dict(module.named_children()).get("_orig_mod")


def _class_name(module: Any) -> str:
    original = _compiled_original(module)
    return type(module if original is None else original).__name__


def _children(parent: Any, name: str) -> Iterator[tuple[Any, str]]:
    for key, child in parent.named_children():
        if key.isdecimal() or isinstance(parent, _NEVER_CALLED):
            key = f"{name}.{key}"
        elif key == "module" or key.endswith("_wrapped_module"):  # DDP, FSDP, checkpoint_wrapper
            key = _class_name(child)
        if isinstance(child, _NEVER_CALLED):
            yield from _children(child, key)
        else:
            yield child, key


def _names(model: Any, max_depth: int | None) -> Iterator[tuple[Any, str | None]]:
    """Name the modules breadth first, so that one with two parents is named by the nearer."""
    level, depth, seen = [(model, _class_name(model))], 0, set()
    while level and (max_depth is None or max_depth < 0 or depth <= max_depth):
        below: list[tuple[Any, str]] = []
        for module, name in level:
            if id(module) in seen:
                continue
            seen.add(id(module))
            yield module, name
            if (original := _compiled_original(module)) is not None:
                yield original, None  # its wrapper has the range
            below += _children(module if original is None else original, name)
        level, depth = below, depth + 1


class TimedModel:
    """Holds the ranges of one model. If two models share a module, the later one names it."""

    def __init__(self, model: Any, max_depth: int | None) -> None:
        self._entries: dict[int, tuple[object, Range | None]] = {}
        for module, name in _names(model, max_depth):
            alive = weakref.ref(module, functools.partial(self._forget, id(module)))
            self._entries[id(module)] = alive, None if name is None else native.range(name)
        _models.append(self)
        self._publish()
        _wrap_calls(True)

    def _publish(self) -> None:
        for key in list(self._entries):
            if entry := self._entries.get(key):
                _ranges[key] = entry[1]

    def _forget(self, key: int, _: object) -> None:
        self._entries.pop(key, None)
        _ranges.pop(key, None)
        if not self._entries and self in _models:
            _models.remove(self)

    def remove(self) -> None:
        for key in list(self._entries):
            self._forget(key, None)
        for other in list(_models):
            other._publish()
        _wrap_calls(bool(_models))
