"""Runs the pipeline in a server's threads, and starts it again after errors."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self

from gputrail.app.ingest import ingest
from gputrail.schemas.config.settings import Settings
from gputrail.schemas.errors import GputrailError

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2


class Background:
    """Ingests while the block runs. With Kafka it also ships, as received spans are spooled."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stopping = threading.Event()
        self._troubles: dict[str, str] = {}
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        self._start("ingest", ingest)
        if self._settings.kafka is not None:
            from gputrail.app.ship import ship

            self._start("shipping", ship)
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        if self._settings.kafka is None:  # what came since the last round
            with suppress(GputrailError):
                ingest(self._settings, once=True, report=lambda _: None)

    @property
    def trouble(self) -> str | None:
        return " ".join(list(self._troubles.values())) or None

    def report(self, name: str, trouble: str | None) -> None:
        """Logs a part's failing and its recovery, once each."""
        if trouble is None:
            if self._troubles.pop(name, None):
                log.info("%s works again", name)
        else:
            if name not in self._troubles:
                log.warning("%s is failing, and will be tried again: %s", name, trouble)
            self._troubles[name] = trouble

    def _start(self, name: str, job: Callable[..., object]) -> None:
        report = partial(self.report, name)

        def keep_running() -> None:
            while not self._stopping.is_set():
                try:
                    job(self._settings, once=False, stopping=self._stopping, report=report)
                except GputrailError as error:
                    report(str(error))
                except Exception as error:  # or the server would look well, and store nothing
                    if name not in self._troubles:
                        log.exception("%s met a bug in gputrail", name)
                    report(repr(error))
                self._stopping.wait(_RETRY_SECONDS)

        self._threads.append(threading.Thread(target=keep_running, name=name, daemon=True))
        self._threads[-1].start()
