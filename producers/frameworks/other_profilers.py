"""Lets go of CUPTI while another profiler runs.

CUPTI takes one subscriber. A profiler that finds another subscribed gets no GPU events, and Kineto
does not try again.
"""

from __future__ import annotations

from gputrail.producers.frameworks.import_hook import when_imported
from gputrail.producers.warning import warn_once
from gputrail.schemas import native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any


class _Tool:
    """A profiler that has one session at a time, and its functions that start and stop one."""

    def __init__(self, name: str, starts: tuple[str, ...], stops: tuple[str, ...]) -> None:
        """The first name in `starts` and in `stops` must exist. The others are optional."""
        self._name, self._starts, self._stops = name, starts, stops
        self._sessions: set[object] = set()

    def _started(self, result: object) -> None:
        self._sessions.add(None)

    def _stopped(self, *args: Any, **kwargs: Any) -> None:
        self._sessions.clear()

    def _resume_if_idle(self) -> None:
        if not self._sessions:
            native.resume_kernels(self._name)

    def _starting(self, start: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            native.pause_kernels(self._name)
            try:
                result = start(*args, **kwargs)
                self._started(result)
                return result
            finally:
                self._resume_if_idle()

        return call

    def _stopping(self, stop: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return stop(*args, **kwargs)
            finally:
                self._stopped(*args, **kwargs)
                self._resume_if_idle()

        return call

    def hook(self, module: ModuleType) -> None:
        from functools import wraps

        if not (hasattr(module, self._starts[0]) and hasattr(module, self._stops[0])):
            warn_once(
                self._name,
                f"cannot tell when this version of {self._name} runs, so it may see no GPU work "
                "while gputrail traces kernels.",
            )
            return
        for name in self._starts + self._stops:
            function = getattr(module, name, None)
            if function is not None and not hasattr(function, "_gputrail_gives_way"):
                wrap = self._starting if name in self._starts else self._stopping
                wrapper = wraps(function)(wrap(function))
                vars(wrapper)["_gputrail_gives_way"] = True
                setattr(module, name, wrapper)


class _Proton(_Tool):
    """Proton's sessions overlap: start() returns an id, and finalize() takes one, or ends all."""

    def _started(self, result: object) -> None:
        self._sessions.add(result)

    def _stopped(self, session: object = None, *args: Any, **kwargs: Any) -> None:
        self._sessions = set() if session is None else {s for s in self._sessions if s != session}


def install() -> None:
    # Kineto takes CUPTI as it prepares, and with a schedule that is a warm-up before its start.
    kineto = _Tool("torch.profiler", ("_prepare_profiler",), ("_disable_profiler",))
    monitor = _Tool("torch.profiler's CUPTI monitor", ("start_collection",), ("stop_collection",))
    jax = _Tool("jax.profiler", ("start_trace",), ("stop_trace", "stop_and_get_fdo_profile"))
    proton = _Proton("triton.profiler", ("start",), ("finalize",))
    # Kernel timers use CUPTI's own binding without subscribing, and shut CUPTI down afterwards.
    binding = _Tool(
        "cupti-python",
        ("activity_enable", "activity_register_callbacks", "subscribe"),
        ("finalize",),
    )
    # A module that defines the functions calls them itself, and its package may have copies.
    for module, tool in {
        "torch.autograd.profiler": kineto,
        "torch.profiler._cupti_monitor": monitor,
        "jax._src.profiler": jax,
        "jax.profiler": jax,
        "triton.profiler.profile": proton,
        "triton.profiler": proton,
        "cupti.cupti": binding,
    }.items():
        when_imported(module, tool.hook)
