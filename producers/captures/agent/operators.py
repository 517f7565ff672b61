"""The `extended` profiler: PyTorch's operators. It waits for the program to import torch."""

import os
import sys
import time

from gputrail.producers.captures.agent.profiler import CaptureProfiler
from gputrail.schemas import native

# The versions whose layouts are in native/sources/torch_ops/torch_library.h. Others could crash.
KNOWN_VERSIONS = tuple(f"2.{minor}" for minor in range(7, 17))
MAX_OPERATORS = 1_000_000  # a few hundred MB of spool

os.register_at_fork(after_in_child=native.stop_operators)


def _torch_version() -> str | None:
    torch = sys.modules.get("torch")
    if torch is None or getattr(getattr(torch, "__spec__", None), "_initializing", False):
        return None
    return str(getattr(torch, "__version__", "of no version"))


class Operators(CaptureProfiler):
    _has_tried = False
    _began: float | None = None
    _full_after_s: float | None = None

    def start(self) -> str | None:
        if native.is_disabled("torch"):
            self._has_tried = True
            return "--disable or GPUTRAIL_DISABLE names torch"
        return self.poll()

    def poll(self) -> str | None:
        if self._began is None:
            return self._attach()
        if self._full_after_s is None and native.count_operators()[0] >= MAX_OPERATORS:
            self._full_after_s = time.monotonic() - self._began
            native.stop_operators()
        return None

    def _attach(self) -> str | None:
        if (version := _torch_version()) is None:
            return None
        self._has_tried = True
        if ".".join(version.split(".")[:2]) not in KNOWN_VERSIONS:
            known = f"{KNOWN_VERSIONS[0]} to {KNOWN_VERSIONS[-1]}"
            return f"this gputrail knows PyTorch {known}, and the program has {version}"
        why_not = native.start_operators(MAX_OPERATORS)
        if why_not is None:
            self._began = time.monotonic()
        return why_not

    def stop(self) -> str | None:
        native.stop_operators()
        if self._began is None:
            return None if self._has_tried else "the program has not imported torch"
        _, left_out, without_memory = native.count_operators()
        self.poll()
        missing = []
        if self._full_after_s is not None:
            missing.append(
                f"operators after the first {self._full_after_s:.1f} s, as a capture keeps "
                f"{MAX_OPERATORS:,}"
            )
        if left_out:
            missing.append(
                f"{left_out:,} operators that came faster than they could be written; raise "
                "GPUTRAIL_RING_BYTES"
            )
        if without_memory:
            missing.append(
                f"the allocations of {without_memory:,} operators, which the program's own "
                "profiler was watching"
            )
        return "; ".join(missing) or None
