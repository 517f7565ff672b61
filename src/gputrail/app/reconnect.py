"""Rides out a broker's outages."""

import logging
import threading
from collections.abc import Callable
from contextlib import closing
from typing import Protocol, TypeVar

from gputrail.schemas.errors import BrokerError

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2


class _Closable(Protocol):
    def close(self) -> None: ...


_Client = TypeVar("_Client", bound=_Closable)


# Is given what the trouble is, or None after work that succeeded.
Tell = Callable[[str | None], None]


def telling(tell: Tell | None) -> Callable[[Exception], None] | None:
    return (lambda error: tell(str(error))) if tell else None


def keep_connected(
    connect: Callable[[], _Client],
    work: Callable[[_Client], None],
    stopping: threading.Event,
    on_trouble: Callable[[Exception], None] | None = None,
    *,
    persist_through: type[Exception] | None = None,
    last_try: bool = False,
) -> None:
    """Run `work` until it returns, connecting again after each BrokerError.

    Failing to connect the first time is raised instead: that is more likely a wrong setting. With
    `persist_through`, no such error is. With `last_try`, a stop between tries gives one more.
    """
    caught = persist_through or BrokerError
    client = None if persist_through else connect()
    while True:
        try:
            if client is None:
                client = connect()
                if not persist_through:
                    log.info("connected to Kafka again")
            with closing(client):
                return work(client)
        except caught as error:
            if on_trouble is not None:
                on_trouble(error)
            elif client is not None:
                log.warning("%s Trying again until it answers.", error)
            client = None
        if stopping.is_set() or (stopping.wait(_RETRY_SECONDS) and not last_try):
            return None
