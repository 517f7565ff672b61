"""Serve: one HTTP server over the store, which keeps the pipeline running meanwhile."""

import logging
import socket
import threading
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from gputrail.app.background import Background
from gputrail.app.query import kernel_rules
from gputrail.schemas.errors import GputrailError, QueryError, SettingsError
from gputrail.schemas.health import PipelineHealth
from gputrail.schemas.settings import Settings
from gputrail.sinks.delta import DeltaStore
from gputrail.sinks.store import Store
from gputrail.sinks.web import jaeger
from gputrail.sinks.web.metrics import route as metrics
from gputrail.sinks.web.readers import Readers

log = logging.getLogger(__name__)


def make_app(settings: Settings, background: Background) -> FastAPI:
    # FastAPI's own pages for the description would load scripts from the internet.
    app = FastAPI(title="gputrail", version=version("gputrail"), docs_url=None, redoc_url=None)
    readers = Readers(
        lambda: Store(settings.store, rules=kernel_rules(settings)), settings.http_query_seconds
    )

    def health() -> PipelineHealth:
        return background.health(0, 0)

    @app.exception_handler(GputrailError)
    def explain(_: Request, error: GputrailError) -> JSONResponse:
        return JSONResponse({"error": str(error)}, 400 if isinstance(error, QueryError) else 503)

    @app.get("/healthz")
    def healthz() -> JSONResponse:
        """200 while the pipeline runs, and 503 while it is failing. It needs no token."""
        failing = background.trouble is not None
        return JSONResponse({"status": "failing" if failing else "ok"}, 503 if failing else 200)

    app.include_router(metrics.router(settings, health))
    app.include_router(jaeger.router(readers))

    # The page: app.include_router(...(readers))

    return app


def _listen(address: str, port: int) -> socket.socket:
    try:
        family, *_, place = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(place[:2], family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        raise SettingsError(
            f"cannot listen on {address}, port {port} ({getattr(error, 'strerror', error)}). "
            "Choose another --port or --bind."
        ) from None


def serve(settings: Settings, stopping: threading.Event) -> None:
    """Blocks until `stopping` is set."""
    with _listen(settings.http_bind, settings.http_port) as listener:
        DeltaStore.open_or_create(settings.store)
        with Background(settings) as background:
            config = uvicorn.Config(
                make_app(settings, background),
                log_level="warning",
                proxy_headers=False,
                server_header=False,
                timeout_graceful_shutdown=5,
                ws="none",
            )
            server = uvicorn.Server(config)
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            address, port = listener.getsockname()[:2]
            log.info("serving %s at http://%s:%d", settings.store, address, port)
            while thread.is_alive() and not stopping.wait(1):
                pass
            server.should_exit = True
            thread.join()
