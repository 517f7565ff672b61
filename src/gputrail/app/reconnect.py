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


def keep_connected(
    connect: Callable[[], _Client],
    work: Callable[[_Client], None],
    stopping: threading.Event,
    tell: Tell | None = None,
) -> None:
    """Run `work` until it returns, connecting again after each BrokerError.

    Failing to connect the first time is raised instead: that is more likely a wrong setting.
    """
    client: _Client | None = connect()
    while True:
        try:
            if client is None:
                client = connect()
                log.info("connected to Kafka again")
            with closing(client):
                return work(client)
        except BrokerError as error:
            if tell is not None:
                tell(str(error))
            elif client is not None:
                log.warning("%s Trying again until it answers.", error)
            client = None
        if stopping.wait(_RETRY_SECONDS):
            return None
