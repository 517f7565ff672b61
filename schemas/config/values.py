"""Reads a setting's value from its text. A ValueError says how to write it."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gputrail.schemas import native
from gputrail.schemas.config.retention import parse_age_ns, parse_cap_bytes

_ON, _OFF = ("1", "true", "t", "yes", "y", "on"), ("0", "false", "f", "no", "n", "off")
_LEAST_MEMORY_BYTES = 128 << 20


@dataclass(frozen=True)
class Secret:
    """Text that is left out when the settings are printed."""

    text: str = field(repr=False)


def switch(text: str) -> bool:
    if text.strip().lower() not in _ON + _OFF:
        raise ValueError("write 1 or 0")
    return text.strip().lower() in _ON


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def count(least: int, most: int = 10**12) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (least <= (number := _number(text)) <= most and number.is_integer()):
            raise ValueError(f"write a whole number from {least:,} to {most:,}")
        return int(number)

    return parse


def seconds(least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not least <= (number := _number(text)) <= most:
            raise ValueError(f"write a number of seconds from {least:g} to {most:,}")
        return number

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.strip().upper() not in choices:
            raise ValueError(f"write one of {', '.join(choices)}")
        return text.strip().upper()

    return parse


def existing_file(text: str) -> Path:
    if not os.path.isfile(text):
        raise ValueError("it names no file")
    return Path(text).absolute()


def topic(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,249}", text):
        raise ValueError("a topic's name has up to 249 letters, digits and . _ -")
    return text


def memory_bytes(text: str) -> int:
    if (size := parse_bytes(text)) < _LEAST_MEMORY_BYTES:
        raise ValueError(f"write a size of {_LEAST_MEMORY_BYTES >> 20}MB or more")
    return size


def parse_bytes(size: object) -> int:
    """Read a size as a recording process does, such as 1048576, "512MB" or "1.5 GiB"."""
    count = native.parse_bytes(str(size))
    if count is None:
        raise ValueError(f"{size!r} is not a size; write it like 1048576, 512MB or 2GB")
    return count


def source_list(sources: str) -> str:
    names = sources.lower().replace(",", " ").split()
    for name in names:
        if name not in native.OPTIONAL_SOURCES:
            raise ValueError(f"{name!r} is none of {', '.join(native.OPTIONAL_SOURCES)}")
    return ",".join(names)


def slow_rules(rules: str) -> str:
    native.check_slow_rules(rules)
    return rules


def age(text: str) -> str:
    parse_age_ns(text)
    return text.strip().lower()


def size_cap(size: str) -> str:
    parse_cap_bytes(size)
    return size.strip()


def server_list(servers: str) -> str:
    if re.search("[@/?=]", servers):  # not repeated, as a login may be in it
        raise ValueError(
            "write it like host:9092, not as a URL; a login goes in GPUTRAIL_KAFKA_SASL_USERNAME "
            "and GPUTRAIL_KAFKA_SASL_PASSWORD"
        )
    addresses = servers.replace(",", " ").split()
    for address in addresses:
        host, colon, port = address.rpartition("]")[2].partition(":")
        named = bool(host) or address.startswith("[")
        if not named or (colon and not (port.isdecimal() and 0 < int(port) < 65536)):
            raise ValueError(f"{address!r} is not a broker's address; write it like host:9092")
    if not addresses:
        raise ValueError("it names no broker; write it like host:9092")
    return ",".join(addresses)


def host_list(hosts: str) -> str:
    if re.search("[@?=]", hosts):  # not repeated, as a login may be in it
        raise ValueError("it must be hosts' names, not URLs; write it like gpu.example.com")
    names = hosts.lower().replace(",", " ").split()
    for name in names:
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError(f"{name!r} is not a host's name; write it like gpu.example.com")
    return ",".join(name.removesuffix(".") for name in names)
