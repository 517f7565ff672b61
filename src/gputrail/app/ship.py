"""Ship: from the spool to Kafka."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from gputrail.app.reconnect import Tell, keep_connected, keep_trying
from gputrail.app.relay import relaying
from gputrail.pipeline.shipper import Shipper
from gputrail.pipeline.spool_share import SpoolShare
from gputrail.schemas.errors import BrokerError, GputrailError, SpoolError
from gputrail.schemas.settings import Settings

log = logging.getLogger(__name__)

_EVERY_SECONDS = 1


def _stuck(settings: Settings, error: Exception) -> str:
    return f"{error} The program runs on, and its events wait in {settings.spool}."


def _ship_until(stopping: threading.Event, shipper: Shipper) -> None:
    while not stopping.wait(_EVERY_SECONDS):
        shipper.ship_waiting(stopping)
    shipper.ship_waiting()  # what the job wrote while we were being stopped


def ship(
    settings: Settings,
    *,
    once: bool,
    stopping: threading.Event | None = None,
    tell: Tell | None = None,
) -> int:
    """Blocks until the spool is sent if `once`, and otherwise until `stopping` is set.

    Unless `once`, it relays captures meanwhile. Returns the number of batches sent.
    """
    stopping = stopping or threading.Event()
    spool = SpoolShare(settings)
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
                if not once:
                    _ship_until(stopping, shipper)
        finally:
            shipped += shipper.shipped

    with spool.shipping():
        if tell is None:  # a server ships only what it has received
            spool.claim()
        if once:
            spool.take_all()
            spool.ask_for_held_totals()
            with closing(connect()) as shipper:
                send(shipper)
        else:
            with relaying(settings):
                keep_connected(connect, send, stopping, tell)
    return shipped


@contextmanager
def shipping_meanwhile(settings: Settings) -> Iterator[None]:
    """Ship from a thread while the block runs, and once after it. Trouble gives one warning."""
    spool = SpoolShare(settings, is_beside_job=True)
    done = threading.Event()
    warned = False

    def warn(error: Exception) -> None:
        nonlocal warned
        if not warned:
            log.warning("%s `gputrail ship` sends them later.", _stuck(settings, error))
        warned = True

    def attempt() -> None:
        with closing(Shipper(spool, settings)) as shipper:
            _ship_until(done, shipper)

    def keep_shipping() -> None:
        try:
            with spool.shipping():
                keep_trying(
                    attempt,
                    done,
                    warn,
                    may_pass=lambda error: isinstance(error, GputrailError),
                    last_try=True,
                )
        except SpoolError as error:
            warn(error)

    thread = threading.Thread(target=keep_shipping, name="shipper", daemon=True)
    with ExitStack() as afterwards:  # in this order, so that the two end side by side
        thread.start()
        afterwards.callback(thread.join)
        afterwards.enter_context(relaying(settings))
        afterwards.callback(done.set)
        yield
