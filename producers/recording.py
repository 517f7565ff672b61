"""start(), flush() and stop(): the life of this process's recorder."""

import atexit
import os
from _thread import RLock

from gputrail import _native
from gputrail.producers import labels
from gputrail.producers.warning import warn_once
from gputrail.schemas import attributes as names
from gputrail.schemas import recorder_settings as settings

_WAIT_SECONDS = 10.0


class _Run:
    """What a forked child needs to record as its parent does."""

    def __init__(self, spool: str | os.PathLike[str] | None, given: dict[str, object]) -> None:
        self.spool = settings.absolute(
            spool or settings.variable("spool") or settings.default_spool()
        )
        self.ring_folder = settings.variable("ring_dir")
        if self.ring_folder is not None:
            in_spool = self.ring_folder == settings.RINGS_IN_SPOOL
            self.ring_folder = "" if in_spool else settings.absolute(self.ring_folder)
        self.ring_bytes = _size("ring_bytes", settings.DEFAULT_RING_BYTES)
        self.spool_bytes = _size("spool_bytes", settings.DEFAULT_SPOOL_BYTES)
        self.labels = given
        self.process = ""

    def begin(self) -> bool:
        self.process = os.urandom(16).hex()
        return _native.start(
            os.fsencode(self.spool),
            self.process,
            labels.resource(self.process, self.labels),
            None if self.ring_folder is None else os.fsencode(self.ring_folder),
            self.ring_bytes,
            self.spool_bytes,
        )


_run: _Run | None = None
_switching = RLock()


def _size(setting: str, default: int) -> int:
    try:
        return settings.parse_bytes(settings.variable(setting) or default)
    except ValueError as error:
        warn_once(setting, f"{settings.PREFIX}{setting.upper()} is ignored: {error}.")
        return default


def start(
    service: str | None = None,
    version: str | None = None,
    *,
    rank: int | None = None,
    attributes: dict[str, object] | None = None,
    spool: str | os.PathLike[str] | None = None,
) -> bool:
    """Begin recording, and return whether it is on. Trouble gives a warning, never an exception.

    If recording is on already, this only changes the labels that are given, for later events.
    """
    global _run
    try:
        named = {names.SERVICE: service, names.VERSION: version}
        given = dict(attributes or {})
        given |= {key: str(value) for key, value in named.items() if value is not None}
        if rank is not None:
            given[names.RANK] = rank

        with _switching:
            if _run is None:
                run = _Run(spool, given)
                _run = run if run.begin() else None
            elif _run.labels | given != _run.labels:
                _run.labels |= given
                _native.flush(_WAIT_SECONDS, labels.resource(_run.process, _run.labels))
    except (OSError, TypeError, ValueError) as error:
        warn_once("start", f"start() failed: {error}. The program runs on.")
    return _run is not None


def flush(timeout: float = _WAIT_SECONDS) -> bool:
    """Wait up to `timeout` seconds for the events so far to reach the spool; True if they did."""
    return _native.flush(timeout)


def stop() -> None:
    """Flush and end recording. Ranges that are still open are stored as unfinished."""
    global _run
    with _switching:
        _run = None
        _native.stop(_WAIT_SECONDS)


def current_process() -> str | None:
    """The id of this run of the process, or None if it is not recording."""
    return _run.process if _run else None


def _record_in_child() -> None:
    global _run, _switching
    _switching = RLock()  # a thread that did not come along may have held it
    if _run is not None and not _run.begin():
        _run = None


# On import rather than in start(), so that the program's own exit handlers run while we record.
atexit.register(stop)
os.register_at_fork(after_in_child=_record_in_child)
