"""One reader's share of the spool: the recordings that were made for its store or its topic."""

import hashlib
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gputrail.pipeline.spool import destinations
from gputrail.pipeline.spool.destinations import Destination
from gputrail.pipeline.spool.files import Spool
from gputrail.schemas import native
from gputrail.schemas.config.settings import Settings, data_folder, usual_spool
from gputrail.schemas.store.locations import BucketPath, location_of

log = logging.getLogger(__name__)

# Whether another host's process lives cannot be told from here, until it has been still this long.
_ABANDONED_SECONDS = 24 * 3600


class SpoolShare(Spool):
    """A recording that names no destination goes to the spool's, and failing that to its default
    store. With `takes_defaults`, this reader stands in for that store.

    A quiet one, as beside a job, keeps to this host's spool and says nothing of others' recordings.
    """

    def __init__(
        self, settings: Settings, *, takes_defaults: bool = False, is_quiet: bool = False
    ) -> None:
        super().__init__(settings.spool)
        self.destination = Destination.of(settings)
        self._settings = settings
        self._takes_defaults, self._is_quiet = takes_defaults, is_quiet
        self._is_claimed = False
        self._others: dict[Path, Spool] = {}

    def claim(self) -> None:
        """From now on, the recordings that name no destination are ours."""
        self._is_claimed = True
        self.prepare()
        with self.errors():
            self.destination.replace_in(self.folder, self.folder)

    @contextmanager
    def shipping(self) -> Iterator[None]:
        with self.serving(self.destination):
            try:
                yield
            finally:
                self.warn_recorders(None)

    def take_all(self) -> None:
        """Makes each recording in the spool ours, unless its own destination has a reader."""
        self.check_format()
        claim, moved = self._claim(), set()
        for folder in self.process_folders():
            made_for = _destination_of(folder, claim)
            if made_for and (self.destination.is_same(made_for) or self.is_served(made_for)):
                continue
            with self.errors(), suppress(FileNotFoundError, NotADirectoryError):
                self.destination.replace_in(folder, self.folder)
                if made_for and not made_for.is_default:
                    moved.add(str(made_for))
        for other in sorted(moved):
            log.info("taking over what was recorded for %s", other)
        if claim and not self.destination.is_same(claim) and not self.is_served(claim):
            with self.errors():
                (self.folder / destinations.FILE).unlink(missing_ok=True)

    def waiting(self) -> list[Path]:
        for folder in self._other_folders():
            spool = self._others.setdefault(folder, Spool(folder))
            spool.check_format()
            if _is_abandoned(spool):
                spool.recover()
        return super().waiting()

    def batch_folders(self) -> Iterator[Path]:
        claim = self._claim()
        for folder in self.process_folders():
            made_for = _destination_of(folder, claim)
            if made_for is None or self.destination.is_same(made_for):
                yield folder
            elif self.batches_of(folder) and not self._is_quiet:
                self._log_left_alone(made_for)
        for spool in list(self._others.values()):
            claim = spool.claimant()
            for folder in spool.process_folders():
                made_for = _destination_of(folder, claim)
                if made_for is None or self.destination.is_same(made_for):
                    yield folder

    def _claim(self) -> Destination | None:
        claim = self.destination if self._is_claimed else self.claimant()
        return self.destination if claim is None and self._takes_defaults else claim

    def _log_left_alone(self, made_for: Destination) -> None:
        text = f"the spool has events for {made_for}, and they are left alone."
        if not self.is_served(made_for):
            command = "ship" if self.destination.is_kafka else "ingest"
            text += (
                f" Nothing is taking them there; `gputrail {command} --once` with these settings "
                "moves all such events here."
            )
        self._log_once(text, logging.INFO)

    def _other_folders(self) -> list[Path]:
        """Lists the default spools of hosts that share this home, and the first release's."""
        folders = [] if self.destination.is_kafka else [self._spool_of_a_server()]
        if self.folder == Path(native.default_spool()):
            folders.append(self.folder.with_name("spool"))
            if not (self.destination.is_kafka or self._is_quiet):
                folders += self.folder.parent.glob("spool-*")
        return [folder for folder in folders if folder != self.folder and os.path.isdir(folder)]

    def _spool_of_a_server(self) -> Path:
        """Returns the spool in which the first release's server kept what it had received."""
        spool = self._settings.store / "_spool"
        if isinstance(spool, BucketPath):
            return data_folder() / "spools" / hashlib.sha256(str(spool).encode()).hexdigest()[:16]
        return spool


def share_of_a_query(settings: Settings, *, is_quiet: bool = False) -> SpoolShare:
    """Returns what a query takes in. A spool that its command line names is meant for its store."""
    return SpoolShare(settings, takes_defaults=settings.spool != usual_spool(), is_quiet=is_quiet)


def _destination_of(folder: Path, claim: Destination | None) -> Destination | None:
    named = Destination.read(folder)
    if named and not named.is_default:
        return named
    return claim or named or _last_store(folder.parent)


def _last_store(spool: Path) -> Destination | None:
    """The first release's recordings name nothing. It noted the store that it last filled."""
    with suppress(OSError):
        store = location_of(os.fsdecode((spool / "store").read_bytes()))
        if isinstance(store, BucketPath) or store.is_dir():
            return Destination(store, is_default=True)
    return None


def _is_abandoned(spool: Spool) -> bool:
    if not spool.folder.name.startswith("spool-"):  # the first release knew of no other host
        return True
    with suppress(OSError):
        changed = [folder.stat().st_mtime for folder in spool.process_folders()]
        return time.time() - max(changed, default=0) > _ABANDONED_SECONDS
    return False
