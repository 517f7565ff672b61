"""Runs a callback once the program has imported a module, without importing it for the program."""

from __future__ import annotations

import sys
from _thread import get_ident

from gputrail.producers.warning import warn_once

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Callback = Callable[[ModuleType], object]

_waiting: dict[str, list[Callback]] = {}
_searching: set[tuple[int, str]] = set()


def when_imported(name: str, callback: Callback) -> None:
    """Call `callback(module)` once: now if `name` is imported, or else when its import ends."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _waiting.setdefault(name, []).append(callback)
    if sys.modules.get(name) is not None:
        try:
            __import__(name)  # waits for another thread that is in the middle of it
        except Exception:  # that import failed, and a later one may not
            return
        _run_callbacks(name)


def _run_callbacks(name: str) -> None:
    module = sys.modules.get(name)
    if module is None:
        return
    for callback in _waiting.pop(name, ()):
        try:
            callback(module)
        except Exception as error:
            warn_once(f"import {name}", f"cannot hook {name}: {error!r}. The program runs on.")


class _Finder:
    """Passes on what the other finders answer, with the module's loader wrapped."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        search = get_ident(), name
        # Another hook like this one asks all the finders too, and so asks us again.
        if name not in _waiting or search in _searching:
            return None
        _searching.add(search)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            answers = (finder.find_spec(name, path, target) for finder in finders)
            spec = next(filter(None, answers), None)
        finally:
            _searching.discard(search)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """Passes for a module's loader, and puts the real one back before the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._real: Any = spec.loader

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module: ModuleType) -> None:
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            self._spec.loader = self._real
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._real
        self._real.exec_module(module)
        _run_callbacks(self._spec.name)
