"""A capture's id."""

import os


def new_capture_id() -> str:
    """64 random bits in hex. Never 0, which the recorder takes for no capture."""
    return f"{int.from_bytes(os.urandom(8)) or 1:016x}"
