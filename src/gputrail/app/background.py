"""The pipeline as a server runs it: in threads, and on through trouble."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from gputrail.app.ingest import ingest
from gputrail.pipeline.spool import Spool
from gputrail.schemas.errors import GputrailError
from gputrail.schemas.health import PipelineHealth
from gputrail.schemas.settings import Settings

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5


class Background:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stopping = threading.Event()
        self._troubles: dict[str, str] = {}
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        self._start("ingest", ingest)
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    @property
    def trouble(self) -> str | None:
        return " ".join(self._troubles.values()) or None

    def health(self, received_spans: int, refused_spans: int) -> PipelineHealth:
        files = []
        with suppress(GputrailError):
            for batch in Spool(self._settings.spool).waiting():
                with suppress(OSError):
                    files.append(batch.stat())
        oldest = max((time.time() - file.st_mtime for file in files), default=0)
        size = sum(file.st_size for file in files)
        return PipelineHealth(
            self.trouble, len(files), size, max(oldest, 0), received_spans, refused_spans
        )

    def _start(self, name: str, job: Callable[..., object]) -> None:
        def keep_running() -> None:
            while not self._stopping.is_set():
                try:
                    job(self._settings, once=False, stopping=self._stopping)
                except GputrailError as error:
                    self._troubles[name] = str(error)
                    log.warning("%s", error)
                    self._stopping.wait(_RETRY_SECONDS)

        self._threads.append(threading.Thread(target=keep_running, name=name, daemon=True))
        self._threads[-1].start()
