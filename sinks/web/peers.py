"""Tells whose socket is at the other end of a loopback connection, by asking the kernel.

A socket whose user is not certain counts as nobody's, so its requests need the token.
"""

import asyncio
import ipaddress
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from starlette.types import Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

_IS_OWNER = "gputrail.is_owner"

# A client that has shut down only its sending side is in FIN_WAIT1 or FIN_WAIT2.
_CONNECTED_STATES = {1, 4, 5}

# See sock_diag(7), and linux/inet_diag.h for the layouts.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHHII")  # nlmsghdr: length, type, flags, sequence, port
_REQUEST = struct.Struct("=BB2xI36sI8s")  # family, protocol, states, both ends, interface, cookie
_REPLY = struct.Struct("=xB62xII")  # inet_diag_msg: state, uid, inode
_ALL_STATES, _NO_COOKIE, _LOOPBACK_INTERFACE = 2**32 - 1, b"\xff" * 8, 1

_EVERY_UID = 2**32 - 1
_DEFAULT_OVERFLOW_UID = 65534


class _Endpoint(NamedTuple):
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int


class _Socket(NamedTuple):
    state: int
    uid: int
    inode: int


class PeerCheckingProtocol(H11Protocol):
    """Asks once for each connection, and gives the answer to each of its requests."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        is_owner = peer_uid(transport.get_extra_info("socket")) == os.geteuid()
        self.app_state = self.app_state | {_IS_OWNER: is_owner}
        super().connection_made(transport)


def is_from_owner(scope: Scope) -> bool:
    """Whether the request's connection was opened by the user who runs the server."""
    return bool(scope.get("state", {}).get(_IS_OWNER))


def peer_uid(connection: socket.socket) -> int | None:
    try:
        theirs, ours = _endpoint(connection.getpeername()), _endpoint(connection.getsockname())
        if not theirs.address.is_loopback:
            return None
        found = _find(theirs, ours)
        # This fails after a reset, when the peer's port may have gone to another user's socket.
        connection.getpeername()
    except OSError:
        return None
    # A socket that was closed has no inode, and may read as root's. Where there is no socket,
    # sock_diag gives the listener on the same port, if there is one.
    if found is None or found.inode == 0 or found.state not in _CONNECTED_STATES:
        return None
    return None if _is_unmapped(found.uid) else found.uid


def _endpoint(name: tuple[str, int]) -> _Endpoint:
    address = ipaddress.ip_address(name[0])
    return _Endpoint(getattr(address, "ipv4_mapped", None) or address, name[1])


def _find(theirs: _Endpoint, ours: _Endpoint) -> _Socket | None:
    with suppress(OSError):  # some kernels and sandboxes have no sock_diag
        if found := _ask_sock_diag(theirs, ours):
            return found
    # sock_diag's "no such socket" is also its answer when its module for TCP is missing.
    return _search_proc(theirs, ours)


def _ask_sock_diag(theirs: _Endpoint, ours: _Endpoint) -> _Socket | None:
    """Makes one look-up in the kernel's hash table, which also finds IPv4-mapped sockets."""
    family = socket.AF_INET if theirs.address.version == 4 else socket.AF_INET6
    ends = struct.pack(
        "!HH16s16s", theirs.port, ours.port, theirs.address.packed, ours.address.packed
    )
    request = _REQUEST.pack(
        family, socket.IPPROTO_TCP, _ALL_STATES, ends, _LOOPBACK_INTERFACE, _NO_COOKIE
    )
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + request)
        reply, (sender, _) = kernel.recvfrom(4096, socket.MSG_DONTWAIT)
    if sender != 0 or _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    return _Socket(*_REPLY.unpack_from(reply, _HEADER.size))


def _search_proc(theirs: _Endpoint, ours: _Endpoint) -> _Socket | None:
    """This is slower than sock_diag, as the kernel lists every socket of the host."""
    ports = f":{theirs.port:04X}", f":{ours.port:04X}"
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(FileNotFoundError), open(table) as rows:
            for row in rows:
                if all(port in row for port in ports):
                    _, local, remote, state, _, _, _, uid, _, inode, *_ = row.split()
                    if (_listed_endpoint(local), _listed_endpoint(remote)) == (theirs, ours):
                        return _Socket(int(state, 16), int(uid), int(inode))
    return None


def _listed_endpoint(text: str) -> _Endpoint:
    """An address is listed as 32-bit words in the host's byte order."""
    digits, _, port = text.partition(":")
    words = [int(digits[at : at + 8], 16) for at in range(0, len(digits), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return _endpoint((str(address), int(port, 16)))


def _is_unmapped(uid: int) -> bool:
    """In a user namespace, all the users that it does not map read as the overflow uid."""
    overflow_uid = _DEFAULT_OVERFLOW_UID
    with suppress(OSError):
        overflow_uid = int(Path("/proc/sys/kernel/overflowuid").read_bytes())
    if uid != overflow_uid:
        return False
    with suppress(OSError):
        counts = Path("/proc/self/uid_map").read_bytes().split()[2::3]
        return sum(map(int, counts)) < _EVERY_UID
    return True
