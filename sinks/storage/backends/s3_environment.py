"""Hides from delta-rs the variables that it would mistake for S3's settings.

It tries every variable of the process as an option, with or without `AWS_`. So `TOKEN` is sent to
the server, `PROXY_URL` gets every request, and `TIMEOUT` stops a table from opening. No option
can undo that: an empty token is sent too, and some servers refuse it. Nor may the variables be
unset for a moment, as this may be a user's program, whose threads and children need them.

So while a table opens, delta-rs's library alone is shown another list: its own pointer to libc's
`environ`, in its global offset table, is turned to a copy that lacks them. A process that has no
such variable is not touched.
"""

import ctypes
import functools
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from deltalake import _internal
from obstore import exceptions
from obstore.store import S3Store

from gputrail.schemas.errors import SettingsError

_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)

_libc = ctypes.CDLL(None, use_errno=True)
_lock = threading.Lock()
_opening_count = 0


@contextmanager
def without_unrelated_variables() -> Iterator[None]:
    """Hides the variables while a block opens a DeltaTable. Several threads may do so at once."""
    global _opening_count
    variables = os.environb.copy()
    unrelated = sorted(filter(_is_unrelated_option, variables))
    if not unrelated:
        yield
        return
    kept = tuple(b"=".join(pair) for pair in variables.items() if pair[0] not in unrelated)
    with _lock:
        try:
            _show(ctypes.addressof(_environ_of(kept)))
        except OSError as error:
            names = ", ".join(map(os.fsdecode, unrelated))
            raise SettingsError(
                f"delta-rs would take {names} for S3's settings, and they cannot be hidden from it "
                f"here ({error}). Unset them."
            ) from None
        _opening_count += 1
    try:
        yield
    finally:
        with _lock:
            _opening_count -= 1
            if _opening_count == 0:
                _show(_real_environ())


@functools.cache
def _is_unrelated_option(name: bytes) -> bool:
    """Asks obstore, which knows the same options. With no bucket it sends nothing."""
    if name.startswith(b"AWS_") or not name.isascii():
        return False
    try:
        S3Store(config={name.decode().lower(): ""})  # type: ignore[arg-type]
    except exceptions.UnknownConfigurationKeyError:
        return False
    except (exceptions.BaseError, ValueError):
        pass  # it knows the name, and misses a value or a bucket
    return True


@functools.cache  # and never freed, as another thread may still be reading it
def _environ_of(entries: tuple[bytes, ...]) -> Any:
    return ctypes.pointer((ctypes.c_char_p * (len(entries) + 1))(*entries, None))


def _real_environ() -> int:
    return ctypes.addressof(ctypes.c_void_p.in_dll(_libc, "environ"))


def _show(environ: int) -> None:
    slot, is_writable = _find_slot()
    if not is_writable:
        _protect(slot, mmap.PROT_READ | mmap.PROT_WRITE)
    ctypes.c_void_p.from_address(slot).value = environ
    if not is_writable:
        with suppress(OSError):
            _protect(slot, mmap.PROT_READ)


def _protect(address: int, protection: int) -> None:
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    if _libc.mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), protection) != 0:
        raise OSError(os.strerror(ctypes.get_errno()))


@functools.cache
def _find_slot() -> tuple[int, bool]:
    """Finds where delta-rs keeps the address of `environ`, and whether that page is writable."""
    library = os.fsencode(os.path.realpath(_internal.__file__))
    wanted = _real_environ().to_bytes(_POINTER_BYTES, sys.byteorder)
    with open("/proc/self/maps", "rb") as maps:
        mappings = [line.split()[:2] for line in maps if library in line]
    for addresses, modes in reversed(mappings):  # the table is among the last
        if modes.startswith(b"r") and b"x" not in modes:
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            offset = ctypes.string_at(start, end - start).find(wanted)
            if offset >= 0 and offset % _POINTER_BYTES == 0:
                return start + offset, b"w" in modes
    raise OSError("its library has no pointer to the environment")
