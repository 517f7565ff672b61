"""Flags that several commands share."""

import functools
import inspect
import re
import time
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any

import typer

from gputrail.schemas import native
from gputrail.schemas.config.retention import NEW_STORE
from gputrail.schemas.config.settings import (
    Settings,
    default_of,
    flag_of,
    is_secret,
    load_settings,
    variable_of,
)
from gputrail.schemas.errors import QueryError
from gputrail.schemas.models.reports import Format, Selection

KAFKA = tuple(name for name in Settings.model_fields if name.startswith("kafka"))
HTTP = tuple(name for name in Settings.model_fields if name.startswith("http"))
RETENTION = tuple(NEW_STORE)
QUERY = ("store", "spool", "kafka")  # without Kafka, a query first takes in the spool
KERNEL_RULES = ("comm_kernels", "compute_kernels")

_Command = Callable[..., None]

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_AGE_PART = r"(\d+(?:\.\d+)?)\s*(s(?:ec)?|m(?:in)?|h|d|w)\s*"


def with_settings(*names: str) -> Callable[[_Command], _Command]:
    """Give a command a flag for each of these settings, and their values as `settings`."""

    def load(**given: Any) -> dict[str, Any]:
        if "disable" in given:  # the one flag that may be given more than once
            given["disable"] = ",".join(given["disable"] or ()) or None
        return {"settings": load_settings(**given)}

    flags = {name: _flag(name) for name in names if not is_secret(name)}
    return functools.partial(_add_flags, flags, {"settings"}, load)


def with_filters(**changed: object) -> Callable[[_Command], _Command]:
    """Give a command the usual filters as flags, and their values as `selection` and `run`.

    Each of `changed` adds a filter, gives it another annotation, or if None leaves it out.
    """

    def select(
        run: str | None, since: int | None, until: int | None, **labels: Any
    ) -> dict[str, Any]:
        selection = Selection(since_ns=since, until_ns=until, **labels)
        if selection.kind not in (None, *native.NODE_KINDS):
            kinds = ", ".join(native.NODE_KINDS)
            raise QueryError(f"{selection.kind!r} is not a kind of node. Use one of: {kinds}.")
        if is_backwards(since, until):
            raise QueryError("--since must be before --until, as in --since 2h --until 1h.")
        return {"selection": selection, "run": run}

    flags = {name: flag for name, flag in (_FILTERS | changed).items() if flag is not None}
    return functools.partial(_add_flags, flags, {"selection", "run"}, select)


def _add_flags(
    flags: dict[str, object],
    replaced: set[str],
    convert: Callable[..., dict[str, Any]],
    command: _Command,
) -> _Command:
    """Show Typer `flags` in place of the `replaced` parameters, which `convert` makes from them."""

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in flags}
        command(**convert(**given), **arguments)

    parameters = [
        p for p in inspect.signature(command).parameters.values() if p.name not in replaced
    ]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)
        for name, flag in flags.items()
    ]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {p.name: p.annotation for p in parameters}
    return with_flags


def _flag(name: str) -> object:
    field = Settings.model_fields[name]
    default = f" Default: {default_of(name)}." if default_of(name) else ""
    is_switch, is_age = field.annotation is bool, name.startswith("keep_")
    option = typer.Option(
        flag_of(name),
        help=f"{field.description}{default} ({variable_of(name)})",
        metavar=None if is_switch else "AGE" if is_age else name.rpartition("_")[2].upper(),
        show_default=False,
    )
    type_ = bool if is_switch else list[str] if name == "disable" else str
    return Annotated[type_ | None, option]


def parse_time(text: str) -> int:
    """Nanoseconds since the epoch, from an age such as 15m or 1h30m, or from an ISO 8601 time."""
    age = text.strip().lower()
    if re.fullmatch(f"(?:{_AGE_PART})+", age):
        parts = re.findall(_AGE_PART, age)
        seconds = time.time() - sum(float(count) * _UNIT_SECONDS[unit[0]] for count, unit in parts)
    else:
        try:
            seconds = datetime.fromisoformat(text.strip()).timestamp()
        except (ValueError, OverflowError):
            raise typer.BadParameter(
                f"{text!r} is not a time. Write an age such as 90s, 15m, 2h or 7d, or a time such "
                "as 2026-03-01T14:00 (local) or 2026-03-01T14:00Z."
            ) from None
    return int(min(max(seconds, 0), 9e9) * 1e6) * 1000


def filter_option(help_text: str) -> Any:
    return typer.Option(help=help_text, show_default=False)


def limit_option(help_text: str) -> Any:
    return typer.Option("--limit", "-n", min=1, max=10**9, help=help_text)


def time_option(help_text: str) -> Any:
    return typer.Option(parser=parse_time, metavar="TIME", help=help_text)


VersionOption = Annotated[str | None, filter_option("Only this version.")]
HostOption = Annotated[str | None, filter_option("Only this host.")]
_FILTERS: dict[str, object] = {
    "service": Annotated[str | None, filter_option("Only this service.")],
    "version": VersionOption,
    "run": Annotated[
        str | None, filter_option("Only this run: its id in `gputrail runs`, or the start of that.")
    ],
    "host": HostOption,
    "rank": Annotated[
        int | None, typer.Option(min=0, max=2**62, help="Only this rank.", show_default=False)
    ],
    "since": Annotated[int | None, time_option("From this age (15m, 2h) or ISO time on.")],
    "until": Annotated[int | None, time_option("Up to this age or time.")],
}
# The commands that read the nodes' totals have these filters too.
NODE_FILTERS = {
    "kind": Annotated[
        str | None, filter_option("Only this kind of node, such as range or kernel.")
    ],
    "until": Annotated[int | None, time_option("Up to this age or time. Both go by 10 s windows.")],
}
FormatOption = Annotated[
    Format, typer.Option("--format", case_sensitive=False, help="How to print the result.")
]


def is_backwards(since_ns: int | None, until_ns: int | None) -> bool:
    return since_ns is not None and until_ns is not None and since_ns >= until_ns
