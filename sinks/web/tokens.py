"""The server's token: the one that the user set, or else one that is generated and saved."""

import fcntl
import hashlib
import logging
import os
import secrets
import stat
from dataclasses import dataclass, field
from pathlib import Path

from gputrail.schemas.config.settings import Settings, data_folder, variable_of
from gputrail.schemas.errors import SettingsError
from gputrail.schemas.store.locations import Location
from gputrail.schemas.store.private_files import make_private_folder, private_opener

log = logging.getLogger(__name__)

LOGIN_PATH = "/login"

_MIN_CHARACTERS = 16
_STDERR = 2


@dataclass(frozen=True)
class Token:
    """Everyone needs a token that the user set. A generated one is needed only by other users."""

    secret: str = field(repr=False)
    is_generated: bool
    file: Path | None = None

    def describe(self, address: str) -> str:
        """Returns the server's URL for its log, and how other users can log in."""
        url = f"http://{address}"
        if not self.is_generated:
            return url
        others = f"the token in {self.file}" if self.file else "a token"
        if _is_log_shared():
            return f"{url} for you, and for others with {others}"
        link = f"http://token:{self.secret}@{address}{LOGIN_PATH}"
        return f"{url} for you, and for others with {others}: {link}"


def token_of(settings: Settings) -> Token:
    if settings.http_token is None:
        return _saved_token(settings.store)
    secret = settings.http_token.text.strip()
    if len(secret) < _MIN_CHARACTERS:
        raise SettingsError(
            f"{variable_of('http_token')} needs at least {_MIN_CHARACTERS} characters. Make one "
            "with: openssl rand -hex 16"
        )
    return Token(secret, is_generated=False)


def _saved_token(store: Location) -> Token:
    """Each store has a token of its own. It is saved, so that Prometheus works after a restart."""
    name = os.path.realpath(store) if isinstance(store, Path) else str(store)
    path = data_folder() / "tokens" / hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
    new = secrets.token_hex(16)
    try:
        make_private_folder(path.parent)
        with open(path, "a+", encoding="utf-8", errors="replace", opener=private_opener) as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # two servers may start at once
            file.seek(0)
            kept = file.read().strip()
            if len(kept) >= _MIN_CHARACTERS and kept.isascii() and kept.isalnum():
                return Token(kept, is_generated=True, file=path)
            file.truncate(0)
            file.write(new)
    except OSError as error:
        log.warning(
            "cannot keep a token in %s (%s), so the next start makes another. Set XDG_DATA_HOME "
            "to a folder that can be written, or set %s.",
            path,
            error.strerror,
            variable_of("http_token"),
        )
        return Token(new, is_generated=True)
    return Token(new, is_generated=True, file=path)


def _is_log_shared() -> bool:
    """Whether stderr is a file that other users can read, or a socket, as systemd's journal is."""
    try:
        mode = os.fstat(_STDERR).st_mode
        if not stat.S_ISREG(mode):
            return stat.S_ISSOCK(mode)
        folders = Path(os.readlink(f"/proc/self/fd/{_STDERR}")).parents
        is_reachable = all(each.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH) for each in folders)
        return is_reachable and bool(mode & (stat.S_IRGRP | stat.S_IROTH))
    except OSError:
        return True
