"""The settings of a recording process. Plain Python: such a process does not load pydantic."""

import os

PREFIX = "GPUTRAIL_"

DEFAULT_SPOOL_BYTES = 2 << 30
DEFAULT_RING_BYTES = 32 << 20
RINGS_IN_SPOOL = "spool"

_UNIT_BYTES = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def variable(setting: str) -> str | None:
    """The value of a setting's variable. One that is empty counts as not set."""
    return os.environ.get(PREFIX + setting.upper(), "").strip() or None


def _xdg_folder(name: str, fallback: str) -> str:
    folder = os.environ.get(name, "")
    return folder if os.path.isabs(folder) else os.path.expanduser(fallback)


def default_spool() -> str:
    return os.path.join(_xdg_folder("XDG_STATE_HOME", "~/.local/state"), "gputrail", "spool")


def default_store() -> str:
    return os.path.join(_xdg_folder("XDG_DATA_HOME", "~/.local/share"), "gputrail", "store")


def absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))


def parse_bytes(size: object) -> int:
    """Read a size such as 1048576, "512MB" or "1.5 GiB". Units are powers of 1024."""
    text = str(size).strip().lower().removesuffix("b").removesuffix("i")
    unit = _UNIT_BYTES.get(text[-1:])
    try:
        count = float(text[:-1]) * unit if unit else float(text)
    except ValueError:
        count = 0
    if not 1 <= count < 1 << 60:
        raise ValueError(f"{size!r} is not a size; write it like 1048576, 512MB or 2GB")
    return int(count)
