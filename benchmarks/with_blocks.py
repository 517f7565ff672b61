"""Timing a `with` block, loop included."""

import time
from collections.abc import Callable
from types import FunctionType
from typing import Any

_loops: dict[object, Callable[..., None]] = {}


def _loop(make: Callable[[str], Any], count: int) -> None:
    for _ in range(count):
        with make("n"):
            pass


def ns_each(make: Callable[[str], Any], count: int) -> float:
    """Python specialises a call for what it has called, so each `make` gets a loop of its own."""
    if make not in _loops:
        _loops[make] = FunctionType(_loop.__code__.replace(), globals())
    began = time.perf_counter_ns()
    _loops[make](make, count)
    return (time.perf_counter_ns() - began) / count
