"""A compile and its stages, as the hooks of every compiler report them.

Each is recorded when it ends, so a compile with thousands of stages holds no memory and fills no
ring. A thread's open ones form a stack, which is how one compiler's work nests in another's.
"""

from __future__ import annotations

import itertools
import os
import re
import threading
from time import monotonic_ns
from typing import Protocol

from gputrail.schemas import native
from gputrail.schemas.models.jit_vocabulary import COMPILERS, UNCLASSIFIED, Phase

# These limits keep a compile's attributes within a span's 2 KB.
MAX_REGION_REASONS = 8
_REASON_CHARACTERS = 72
_TEXT_BYTES = 160
_DETAIL_BYTES = 400
_CONTEXT_CHARACTERS, _QUOTED_CHARACTERS = 60, 180

_MAX_FUNCTIONS = 4096
MAX_SIGNATURE_CHARACTERS = 2000  # that a hook keeps in LastSeen


class Observer(Protocol):
    def add_stage(self, stage: Stage) -> None: ...
    def add_compile(self, done: Compile) -> None: ...


_observers: list[Observer] = []
_observing = threading.RLock()


def observe(observer: Observer) -> None:
    with _observing:
        _observers.append(observer)


def stop_observing(observer: Observer) -> None:
    """When this returns, no thread is in a call to the observer."""
    with _observing:
        _observers.remove(observer)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stack: list[Timed] = []


def _new_ids() -> itertools.count[int]:
    return itertools.count((int.from_bytes(os.urandom(8)) >> 2) + 1)


_this_thread, _ids = _Thread(), _new_ids()


def _reset_after_fork() -> None:
    global _this_thread, _ids, _observing
    _this_thread, _ids, _observing = _Thread(), _new_ids(), threading.RLock()


os.register_at_fork(after_in_child=_reset_after_fork)


def as_reason(text: object) -> str:
    """Make text safe inside `functions[reason=n,…]`. `TypingError` becomes `typing_error`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(text or "")[: 4 * _REASON_CHARACTERS])
    words = "_".join(re.findall(r"[a-z0-9]+", spaced.lower()))
    return words[:_REASON_CHARACTERS].rstrip("_") or UNCLASSIFIED


def clip(text: str | None, max_bytes: int = _DETAIL_BYTES) -> str | None:
    """Return the text as one line of at most `max_bytes`, without a terminal's colours."""
    if text is None:
        return None
    line = " ".join(re.sub(r"\x1b\[[\d;]*m", "", text[: 8 * max_bytes]).split())
    return line.encode(errors="backslashreplace")[:max_bytes].decode(errors="ignore")


def describe_change(before: str, after: str) -> str:
    """Quote two signatures, from a little before the point where they begin to differ."""
    alike = sum(itertools.takewhile(bool, map(str.__eq__, before, after)))
    start = max(alike - _CONTEXT_CHARACTERS, 0)
    ellipsis = "..." if start else ""
    was, now = (ellipsis + text[start : start + _QUOTED_CHARACTERS] for text in (before, after))
    return f"{now} after {was}"


def describe_error(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:
        message = ""
    return f"{type(error).__name__}: {message}".removesuffix(": ")


class Timed:
    """A compile or a stage. It begins when it is made, inside whatever its thread has open."""

    def __init__(self, compiler: str, start_ns: int | None = None) -> None:
        self._stack = _this_thread.stack
        self._parent = self._stack[-1] if self._stack else None
        self.compiler = compiler
        self.id = next(_ids)
        self._step = native.current_step()
        self.start_ns = monotonic_ns() if start_ns is None else start_ns
        self.duration_ns = self._children_ns = self._nested_compiles_ns = 0
        self._stack.append(self)

    @property
    def self_ns(self) -> int:
        return max(self.duration_ns - self._children_ns, 0)

    def suspend(self) -> None:
        """Leave the thread's stack unrecorded, until it is known whether more will follow."""
        self._stack.remove(self)

    def resume(self) -> None:
        self._stack.append(self)

    def _close(self, end_ns: int | None) -> bool:
        """End it and whatever was left open inside it. Returns False if it had ended already."""
        if self not in self._stack:
            return False
        while self._stack[-1] is not self:
            self._stack[-1].end(end_ns=end_ns)
        self._stack.pop()
        self.duration_ns = max((monotonic_ns() if end_ns is None else end_ns) - self.start_ns, 0)
        if self._parent is not None:
            self._parent._children_ns += self.duration_ns
            self._parent._nested_compiles_ns += (
                self.duration_ns if isinstance(self, Compile) else self._nested_compiles_ns
            )
        return True

    def _record(
        self, name: str, error: BaseException | None, attributes: dict[str, object]
    ) -> None:
        root = self._stack[0] if self._stack else self
        native.record_compile(
            name,
            (self.id, self._parent.id if self._parent else 0, root.id),
            self.start_ns,
            self.duration_ns,
            self.self_ns,
            self._step,
            None if error is None else clip(type(error).__name__, _REASON_CHARACTERS),
            {
                f"jit.{key}": value
                for key, value in ({"compiler": self.compiler} | attributes).items()
            },
        )

    def end(self, error: BaseException | None = None, end_ns: int | None = None) -> None:
        raise NotImplementedError


class Stage(Timed):
    def __init__(
        self, compiler: str, name: str, phase: Phase | None, start_ns: int | None = None
    ) -> None:
        super().__init__(compiler, start_ns)
        self.name, self.phase = clip(name, _TEXT_BYTES) or "", phase

    def end(self, error: BaseException | None = None, end_ns: int | None = None) -> None:
        if self._close(end_ns):
            attributes: dict[str, object] = {"stage": self.name, "phase": self.phase}
            self._record(f"{self.compiler}.{self.name}", error, attributes)
            with _observing:
                for observer in _observers:
                    observer.add_stage(self)


class Compile(Timed):
    """One compile, in which a hook fills what its compiler shows. Reasons use as_reason()."""

    def __init__(
        self, compiler: str, function: str, location: str | None = None, start_ns: int | None = None
    ) -> None:
        super().__init__(compiler, start_ns)
        self.function, self.location = function, location
        self.is_function = True  # False for a part of one, or for work that is no attempt
        self.target: str | None = None
        self.signature: str | None = None
        self.cache_hit: bool | None = None
        self.declined: str | None = None  # why it gave no code; with an error, its type by default
        self.fallback: str | None = None  # the back end that runs it instead
        self.fallback_reason = UNCLASSIFIED
        self.recompile_reason: str | None = None
        self.recompile_detail: str | None = None
        self.region_successes = 0
        self.region_declines: list[str] = []
        self.detail: str | None = None  # of a decline or a fallback, in the compiler's words

    @property
    def own_ns(self) -> int:
        """Its time without the compiles inside it, so that all compiles' own times add up."""
        return max(self.duration_ns - self._nested_compiles_ns, 0)

    def end(self, error: BaseException | None = None, end_ns: int | None = None) -> None:
        if not self._close(end_ns):
            return
        if error is not None:
            self.declined = self.declined or as_reason(type(error).__name__)
            self.detail = self.detail or describe_error(error)
        self.region_declines[MAX_REGION_REASONS:] = [UNCLASSIFIED] * (
            len(self.region_declines) - MAX_REGION_REASONS
        )
        function = clip(self.function, _TEXT_BYTES)
        self._record(
            f"{self.compiler}: {function}", error, {"function": function} | self._attributes()
        )
        with _observing:
            for observer in _observers:
                observer.add_compile(self)

    def _attributes(self) -> dict[str, object]:
        """The attributes that reports count come first, as the last ones may not fit."""
        shows_recompiles = COMPILERS[self.compiler].shows_recompiles
        return {
            "own_ns": self.own_ns,
            "is_function": self.is_function,
            "declined": self.declined if self.is_function else None,
            "fallback": self.fallback,
            "fallback_reason": self.fallback and self.fallback_reason,
            "recompiled": self.recompile_reason is not None if shows_recompiles else None,
            "recompile_reason": self.recompile_reason,
            "region_attempts": self.region_successes + len(self.region_declines) or None,
            "region_successes": self.region_successes or None,
            "region_declines": self.region_declines[:MAX_REGION_REASONS] or None,
            "cache_hit": self.cache_hit,
            "location": self.location and clip(self.location[-_TEXT_BYTES:], _TEXT_BYTES),
            "target": clip(self.target, _REASON_CHARACTERS),
            "detail": clip(self.detail),
            "recompile_detail": clip(self.recompile_detail),
            "signature": clip(self.signature),
        }


def open_compile(compiler: str) -> Compile | None:
    """Return this thread's innermost compile, if it is this compiler's."""
    for timed in reversed(_this_thread.stack):
        if isinstance(timed, Compile):
            return timed if timed.compiler == compiler else None
    return None


def open_stage(compiler: str, name: str) -> Stage | None:
    """Return the open stage of that name in this thread's innermost compile."""
    for timed in reversed(_this_thread.stack):
        if not isinstance(timed, Stage):
            break
        if timed.compiler == compiler and timed.name == name:
            return timed
    return None


class LastSeen(dict[object, tuple[str, ...]]):
    """Remembers what recent functions were last compiled for, where a compiler does not say."""

    def note(self, function: object, arguments: tuple[str, ...]) -> None:
        self.pop(function, None)
        self[function] = arguments
        if len(self) > _MAX_FUNCTIONS:
            self.pop(next(iter(self.copy())), None)


def abandon(compiler: str) -> None:
    """Forget what a hook that has failed left open on this thread."""
    stack = _this_thread.stack
    stack[:] = [timed for timed in stack if timed.compiler != compiler]
