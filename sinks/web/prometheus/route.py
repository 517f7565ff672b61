"""The route itself, and the figures of the server's own pipeline."""

import gzip
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from fastapi import APIRouter, Request, Response
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gputrail.schemas.config.settings import Settings
from gputrail.schemas.errors import ServerBusy, StoreError
from gputrail.schemas.models.health import PipelineHealth
from gputrail.sinks.storage.delta import DeltaStore
from gputrail.sinks.web.prometheus.space import space_families
from gputrail.sinks.web.prometheus.tally import Tally

log = logging.getLogger(__name__)

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


@dataclass
class _Families(Collector):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def _text(families: Iterable[Metric]) -> bytes:
    return generate_latest(_Families(families))


def _pipeline(health: PipelineHealth, readable: bool) -> Iterator[Metric]:
    for name, value, text in [
        ("store_readable", readable, "0 while the store cannot be read; its metrics are absent."),
        ("pipeline_failing", health.trouble is not None, "1 while ingest or shipping is failing."),
        ("spool_batches", health.spool_batches, "Batches that wait in this server's spool."),
        ("spool_bytes", health.spool_bytes, "The size of those batches."),
        ("spool_oldest_seconds", health.spool_oldest_seconds, "The age of the oldest, or 0."),
    ]:
        yield GaugeMetricFamily(f"gputrail_{name}", text, float(value))
    yield CounterMetricFamily(
        "gputrail_received_spans", "Spans taken over OTLP/HTTP.", health.received_spans
    )
    yield CounterMetricFamily(
        "gputrail_refused_spans", "Spans refused over OTLP/HTTP.", health.refused_spans
    )


class Scraper:
    """Counts nothing until it is first asked, so a server that nobody scrapes pays nothing."""

    def __init__(self, settings: Settings, health: Callable[[], PipelineHealth]) -> None:
        self._settings = settings
        self._health = health
        self._turn = threading.Lock()
        self._tally: Tally | None = None
        self._store: DeltaStore | None = None
        self._nodes = b""
        self._readable = True

    def scrape(self, now: float) -> bytes:
        if not self._turn.acquire(timeout=self._settings.http_query_seconds):
            raise ServerBusy("an earlier scrape is still counting what has arrived. Try again.")
        try:
            return self._stored(now) + _text(_pipeline(self._health(), self._readable))
        finally:
            self._turn.release()

    def _stored(self, now: float) -> bytes:
        try:
            self._tally = tally = self._tally or Tally(self._settings)
            if tally.catch_up(now) or not self._nodes:
                self._nodes = _text(tally.node_families())
            self._store = self._store or DeltaStore(self._settings.store)
            space = _text(space_families(self._store))
        except StoreError as error:
            if self._readable:
                log.warning("%s", error)
            self._readable = False
            return b""  # counters that stood still would say that nothing is running
        self._readable = True
        return self._nodes + _text(tally.process_families(now)) + space


def router(settings: Settings, health: Callable[[], PipelineHealth]) -> APIRouter:
    routes = APIRouter(tags=["Prometheus"])
    scraper = Scraper(settings, health)

    @routes.get("/metrics", response_class=Response)
    def metrics(request: Request) -> Response:
        """Nodes, GPU busy time, memory, devices, lag and losses, in Prometheus's text format."""
        text = scraper.scrape(time.time())
        if "gzip" not in request.headers.get("accept-encoding", ""):
            return Response(text, media_type=_TEXT_FORMAT)
        return Response(gzip.compress(text, 1), 200, {"Content-Encoding": "gzip"}, _TEXT_FORMAT)

    return routes
