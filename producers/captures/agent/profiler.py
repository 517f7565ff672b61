"""The interface of a capture's profiler. runner.py lists those that there are."""


class CaptureProfiler:
    """Each method returns what could not be collected and why, or None.

    After such an answer, or an exception, only stop() is called. It is called in any case, once.
    """

    def __init__(self, capture_id: str) -> None:
        self.capture_id = capture_id

    def start(self) -> str | None:
        return None

    def poll(self) -> str | None:
        """Called a few times a second."""
        return None

    def stop(self) -> str | None:
        return None
