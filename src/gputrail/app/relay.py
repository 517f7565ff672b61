"""Relays captures beside a shipper, with a thread and clients that shipping never waits for."""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache, partial

from kafka import errors

from gputrail.app.reconnect import keep_trying
from gputrail.pipeline.captures.control import NoLeader
from gputrail.pipeline.captures.mailbox import Mailbox
from gputrail.pipeline.captures.relay import Relay
from gputrail.pipeline.spool.files import Spool
from gputrail.schemas.config.settings import Settings, variable_of
from gputrail.schemas.errors import GputrailError

log = logging.getLogger(__name__)

_REFUSED_SECONDS = 10
_CLOSE_SECONDS = 0.5

_LOGGED_BY_SHIPPER = errors.RetriableError, errors.SaslAuthenticationFailedError


@contextmanager
def relaying(settings: Settings) -> Iterator[None]:
    if settings.control_topic is None:
        yield
        return
    mailbox = Mailbox(Spool(settings.spool))
    done = threading.Event()
    warn = lru_cache(maxsize=16)(partial(log.warning, "%s"))  # once for each text

    def on_trouble(error: Exception) -> None:
        cause = error.__cause__
        if not isinstance(error, GputrailError):  # such as a message that cannot be unpacked
            warn(f"the relay of captures met {error!r}, and begins again")
        elif isinstance(error, NoLeader) or (
            isinstance(cause, errors.BrokerResponseError)
            and not isinstance(cause, _LOGGED_BY_SHIPPER)
        ):
            warn(
                f"captures from other hosts cannot reach this one, though shipping goes on: "
                f"{error} To do without them, set {variable_of('kafka_control_topic')}=off."
            )
            done.wait(_REFUSED_SECONDS)

    def relay() -> None:
        with closing(Relay(mailbox, settings)) as connected:
            connected.run(done)

    keep_relaying = partial(keep_trying, relay, done, on_trouble, is_transient=lambda _: True)
    thread = threading.Thread(target=keep_relaying, name="relay", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        answer_s = min(settings.kafka_timeout_seconds, settings.kafka_deadline_seconds)
        thread.join(answer_s if mailbox.answers() else _CLOSE_SECONDS)
