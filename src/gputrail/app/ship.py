"""Ship: from the spool to Kafka."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext

from gputrail.app.reconnect import Report, keep_trying, warn_of_outage
from gputrail.app.relay import relaying
from gputrail.pipeline.kafka.shipper import Shipper
from gputrail.pipeline.spool.files import Spool
from gputrail.pipeline.spool.share import SpoolShare
from gputrail.schemas.config.settings import Settings
from gputrail.schemas.errors import BrokerError, GputrailError

log = logging.getLogger(__name__)

_EVERY_SECONDS = 1
_CHECK_SECONDS = 0.1
_LAST_TRY_SECONDS = 3


class _Shipping:
    """Ships from a thread, so that no broker and no lock can hold the caller past its deadline.

    Once `stopping` is set, the thread ends when it has sent what the spool held by then.
    """

    def __init__(
        self, spool: Spool, settings: Settings, stopping: threading.Event, *, once: bool
    ) -> None:
        self._settings, self._stopping, self._once = settings, stopping, once
        self._spool = spool
        self._given_up = threading.Event()
        self._ended = threading.Event()
        self._shipper: Shipper | None = None
        self._shipped_before = 0
        self._failed_at = 0.0
        self.has_connected = False
        self.trouble: Exception | None = None  # the last error, until shipping works again
        self.fatal: Exception | None = None  # what ended the thread

    @property
    def shipped(self) -> int:
        shipper = self._shipper
        return self._shipped_before + (shipper.shipped if shipper else 0)

    @property
    def failing_since(self) -> float | None:
        shipper = self._shipper
        if self.trouble is None or (shipper and shipper.shipped):
            return None
        return self._failed_at if self.has_connected else -math.inf

    def start(
        self,
        on_change: Callable[[Exception | None], None],
        is_transient: Callable[[Exception], bool],
    ) -> None:
        """`on_change` is given each error before `trouble` is, and None when shipping works."""

        def note(error: Exception | None) -> None:
            if self._given_up.is_set():
                return
            on_change(error)
            if self.trouble is None:
                self._failed_at = time.monotonic()
            self.trouble = error

        def keep_shipping() -> None:
            try:
                keep_trying(
                    lambda: self._try(note), self._given_up, note, is_transient=is_transient
                )
            except Exception as error:
                self.fatal = error
            finally:
                self._ended.set()

        threading.Thread(target=keep_shipping, name="shipper", daemon=True).start()

    def finish(self, give_up_at: Callable[[], float]) -> str | None:
        """Waits for the thread, once `stopping` is set. If it gives up, returns what is left."""
        has_batches = False
        while not self._ended.wait(_CHECK_SECONDS):
            is_failing = self.failing_since is not None
            has_batches = has_batches or (is_failing and self._left() is not None)
            if time.monotonic() >= give_up_at() or (is_failing and not has_batches):
                self._given_up.set()
                if shipper := self._shipper:
                    shipper.close()
                self._ended.wait(2 * _CHECK_SECONDS)
                return self._left()
        return None

    def wait_for_stop(self) -> None:
        while not self._stopping.is_set() and not self._ended.wait(_CHECK_SECONDS):
            pass

    def _left(self) -> str | None:
        batches = self._spool.waiting()
        if not batches:
            return None
        return f"{len(batches):,} batch(es) of {len({b.parent for b in batches}):,} process(es)"

    def _try(self, note: Callable[[Exception | None], None]) -> None:
        with closing(Shipper(self._spool, self._settings)) as shipper:
            self._shipper, self.has_connected = shipper, True
            try:
                is_last = self._once or self._stopping.is_set()
                shipper.ship_waiting()
                note(None)
                while not is_last and not self._given_up.is_set():
                    is_last = self._stopping.wait(_EVERY_SECONDS)
                    shipper.ship_waiting()
            finally:
                self._shipper = None
                self._shipped_before += shipper.shipped


def _stuck(settings: Settings, error: Exception) -> str:
    return f"{error} The program runs on, and its events wait in {settings.spool}."


def ship(
    settings: Settings,
    *,
    once: bool,
    stopping: threading.Event | None = None,
    report: Report | None = None,
) -> int:
    """Blocks until the spool is sent if `once`, and otherwise until `stopping` is set as well.

    From then on it tries until the deadline, and raises BrokerError if batches are left. Unless
    `once`, it rides out outages and relays captures meanwhile. Returns the number of batches sent.
    """
    stopping = stopping or threading.Event()
    spool = SpoolShare(settings)
    shipping = _Shipping(spool, settings, stopping, once=once)

    def on_change(error: Exception | None) -> None:
        stuck = f"the shipper is stuck: {_stuck(settings, error)}" if error else None
        spool.warn_recorders(stuck)
        if report:
            report(str(error) if error else None)
        elif error and not shipping.trouble:
            warn_of_outage(error)
        elif shipping.trouble and not error:
            log.info("connected to Kafka again")

    def is_transient(error: Exception) -> bool:
        """A failure to connect at the start is more likely a wrong setting."""
        rides_out = stopping.is_set() or (shipping.has_connected and not once)
        return rides_out and isinstance(error, BrokerError)

    with spool.shipping():
        if report is None:  # a server ships only what it has received
            spool.claim()
        if once:
            spool.take_all()
            spool.ask_for_held_totals()
        with nullcontext() if once else relaying(settings):
            shipping.start(on_change, is_transient)
            shipping.wait_for_stop()
            deadline = time.monotonic() + settings.kafka_deadline_seconds
        if left := shipping.finish(lambda: deadline):
            raise BrokerError(
                f"stopped with {left} left in {settings.spool}, after trying Kafka at "
                f"{settings.kafka} for {settings.kafka_deadline_seconds:g} s more. Keep that "
                "folder, and `gputrail ship` sends them later."
            )
    if shipping.fatal:
        raise shipping.fatal
    return shipping.shipped


@contextmanager
def shipping_meanwhile(settings: Settings) -> Iterator[None]:
    """Ship while the block runs, and then what it left. Each outage gives one warning, no error.

    The deadline counts from the start of an outage, so a long one does not hold up a job's end.
    """
    done = threading.Event()
    spool = SpoolShare(settings, is_quiet=True)
    shipping = _Shipping(spool, settings, done, once=False)

    def warn(error: Exception | None) -> None:
        if error and not shipping.trouble:
            log.warning("%s `gputrail ship` sends them later.", _stuck(settings, error))

    def finish(ended_at: float) -> None:
        def give_up_at() -> float:
            deadline_s, since = settings.kafka_deadline_seconds, shipping.failing_since
            if since is None:
                return ended_at + deadline_s
            return min(ended_at + deadline_s, max(since + deadline_s, ended_at + _LAST_TRY_SECONDS))

        try:
            if left := shipping.finish(give_up_at):
                warn(BrokerError(f"Kafka at {settings.kafka} did not take {left} in time."))
            warn(shipping.fatal)
        except GputrailError as error:
            warn(error)

    with ExitStack() as lock:
        try:
            lock.enter_context(spool.shipping())
        except GputrailError as error:
            warn(error)
            yield
            return
        shipping.start(warn, is_transient=lambda error: isinstance(error, GputrailError))
        with relaying(settings):  # which ends while the last batches are sent
            try:
                yield
            finally:
                done.set()
                lock.callback(finish, time.monotonic())
