"""Ship: from the spool to Kafka."""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

from gputrail.app.reconnect import Tell, keep_connected
from gputrail.pipeline.shipper import Shipper
from gputrail.pipeline.spool import Spool
from gputrail.schemas.errors import BrokerError, GputrailError
from gputrail.schemas.settings import Settings

log = logging.getLogger(__name__)

_EVERY_SECONDS = 1
_RETRY_SECONDS = 5


def _stuck(settings: Settings, error: Exception) -> str:
    return f"{error} The program runs on, and its events wait in {settings.spool}."


def ship(
    settings: Settings,
    *,
    once: bool,
    stopping: threading.Event | None = None,
    tell: Tell | None = None,
) -> int:
    """Blocks until the spool is sent if `once`, and otherwise until `stopping` is set.

    Returns the number of batches sent.
    """
    stopping = stopping or threading.Event()
    spool = Spool(settings.spool)
    shipped = 0

    @contextmanager
    def telling_recorders() -> Iterator[None]:
        try:
            yield
        except BrokerError as error:
            spool.tell_recorders(f"the shipper is stuck: {_stuck(settings, error)}")
            raise

    def connect() -> Shipper:
        with telling_recorders():
            shipper = Shipper(spool, settings)
        spool.tell_recorders(None)
        return shipper

    def send(shipper: Shipper) -> None:
        nonlocal shipped
        try:
            with telling_recorders():
                shipper.ship_waiting(stopping)
                if tell is not None:
                    tell(None)
                while not once and not stopping.wait(_EVERY_SECONDS):
                    shipper.ship_waiting(stopping)
                if not once:
                    shipper.ship_waiting()  # what the job wrote while we were being stopped
        finally:
            shipped += shipper.shipped

    with spool.shipping():
        if once:
            with closing(connect()) as shipper:
                send(shipper)
        else:
            keep_connected(connect, send, stopping, tell)
    return shipped


@contextmanager
def shipping_meanwhile(settings: Settings) -> Iterator[None]:
    """Ship from a thread while the block runs, and once after it. Trouble gives one warning."""
    spool = Spool(settings.spool)
    done = threading.Event()

    def keep_shipping() -> None:
        warned = False
        while True:
            try:
                with spool.shipping(), closing(Shipper(spool, settings)) as shipper:
                    while not done.wait(_EVERY_SECONDS):
                        shipper.ship_waiting(done)
                    return shipper.ship_waiting()
            except GputrailError as error:
                if not warned:
                    log.warning("%s `gputrail ship` sends them later.", _stuck(settings, error))
                warned = True
            if done.wait(_RETRY_SECONDS):
                return None

    thread = threading.Thread(target=keep_shipping, name="shipper", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
