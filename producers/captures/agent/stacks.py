"""The `sample` profiler. The sampler is native, and needs Python only for the threads' names."""

import os
import sys

from gputrail.producers.captures.agent.profiler import CaptureProfiler
from gputrail.schemas import native


def _thread_names() -> dict[int, str]:
    # Not enumerate(), whose lock the program would then wait for while this thread lacks the GIL.
    threads = list(getattr(sys.modules.get("threading"), "_active", {}).values())
    names = {t.native_id: t.name for t in threads if type(t).__name__ != "_DummyThread"}
    names.setdefault(os.getpid(), "MainThread")  # after a fork, its native_id may be the parent's
    return names


class Stacks(CaptureProfiler):
    def start(self) -> str | None:
        return native.start_sampler(self.capture_id) or self.poll()

    def poll(self) -> str | None:
        native.name_sampled_threads(_thread_names())
        return None

    def stop(self) -> str | None:
        try:
            self.poll()
        finally:
            missing = native.stop_sampler()
        return missing
