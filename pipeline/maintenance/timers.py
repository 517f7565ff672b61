"""When each periodic task or warning was last due."""

import json
import time
from contextlib import suppress

from gputrail.sinks.storage.backends.backend import MAINTENANCE, Backend

_RECORD = f"{MAINTENANCE}/timers.json"


class Timers:
    """Given a backend, it keeps the times in the store, as a process may last only one round."""

    def __init__(self, backend: Backend | None = None) -> None:
        self._backend = backend
        self._last_ns: dict[str, int] = {}
        if backend is not None:
            with suppress(OSError, ValueError, TypeError, AttributeError):
                saved = json.loads(backend.read_record(_RECORD))
                self._last_ns = {task: int(at) for task, at in saved.items()}

    def last_ns(self, task: str) -> int:
        return self._last_ns.get(task, 0)

    def is_due(self, task: str, every_ns: int) -> bool:
        """Returns whether the task is due. If it is, its next period begins now."""
        now_ns = time.time_ns()
        if abs(now_ns - self.last_ns(task)) < every_ns:
            return False
        self._last_ns[task] = now_ns
        if self._backend is not None:
            with suppress(OSError):
                self._backend.write(_RECORD, json.dumps(self._last_ns).encode())
        return True
