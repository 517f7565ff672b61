"""Where a recording is meant to go. Each process's folder in the spool has a file that says so."""

import hashlib
import os
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gputrail.schemas.config.settings import Settings
from gputrail.schemas.store.locations import Location, parse_location
from gputrail.schemas.store.private_files import write_private_file

FILE = "destination"


@dataclass(frozen=True)
class Topic:
    name: str
    servers: frozenset[str]

    @classmethod
    def of(cls, name: str, servers: str) -> Self:
        addresses = servers.lower().replace(",", " ").split()
        return cls(name, frozenset(address.removesuffix(":9092") for address in addresses))


@dataclass(frozen=True)
class Destination:
    """A store or a topic. If the user named neither, `ingest` or `ship` may override it."""

    target: Location | Topic
    is_default: bool = False

    @classmethod
    def of(cls, settings: Settings) -> Self:
        if settings.kafka is None:
            return cls(settings.store)
        return cls(Topic.of(settings.kafka_topic, settings.kafka))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Reads a folder's destination, or returns None if it has none."""
        with suppress(OSError, ValueError):
            kind, _, rest = os.fsdecode((folder / FILE).read_bytes()).partition(" ")
            if kind == "kafka":
                name, _, servers = rest.partition(" ")
                return cls(Topic.of(name, servers))
            if kind in ("store", "default"):
                return cls(parse_location(rest), kind == "default")
        return None

    def encode(self) -> bytes:
        """Returns the file's content, which native/recorder/session/settings.cpp writes too."""
        if isinstance(self.target, Topic):
            return os.fsencode(f"kafka {self.target.name} {','.join(sorted(self.target.servers))}")
        return os.fsencode(f"{'default' if self.is_default else 'store'} {self.target}")

    def replace_in(self, folder: Path, spool: Path) -> None:
        """Replaces the file atomically, since any reader would take a folder with an empty one."""
        draft = spool / f"{FILE}.{uuid.uuid4().hex}.tmp"
        try:
            write_private_file(draft, self.encode())
            draft.rename(folder / FILE)
        finally:
            draft.unlink(missing_ok=True)

    @property
    def is_kafka(self) -> bool:
        return isinstance(self.target, Topic)

    @property
    def digest(self) -> str:
        """A short id, which the names of lock files use."""
        name = str(self) if isinstance(self.target, Topic) else str(self.target.resolve())
        return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]

    def is_same(self, other: "Destination") -> bool:
        """Two lists of bootstrap servers name one cluster if they have any in common."""
        ours, theirs = self.target, other.target
        if isinstance(ours, Topic) and isinstance(theirs, Topic):
            return ours.name == theirs.name and not ours.servers.isdisjoint(theirs.servers)
        if isinstance(ours, Topic) or isinstance(theirs, Topic):
            return False
        return ours == theirs or ours.resolve() == theirs.resolve()

    def __str__(self) -> str:
        if isinstance(self.target, Topic):
            return f"the topic {self.target.name} at {','.join(sorted(self.target.servers))}"
        return f"the store at {self.target}"
