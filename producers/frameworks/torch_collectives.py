"""Hands each new process group to native/sources/collectives, which records its collectives."""

import os
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from gputrail.schemas import native

_why_not_followed: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()  # by group


def _backends(c10d: Any, group: Any) -> dict[int, bool]:
    """The address of each, and whether the Flight Recorder takes its numbers from that backend."""
    recording_themselves = getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", None)  # or else all do
    backends = {}
    for name, backend_type in group.BackendType.__members__.items():
        with suppress(RuntimeError):  # it has none of this type
            if address := group._backend_id(backend_type):
                backends[address] = (
                    recording_themselves is None or name.lower() in recording_themselves
                )
    return backends


def _restart_count() -> int:
    count = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return int(count) if count.isdecimal() else 0


def _track_new_groups(c10d: Any) -> None:
    for group, group_ranks in list(c10d._world.pg_group_ranks.items()):
        # A number stands in for a group that this rank is not in.
        if isinstance(group, c10d.ProcessGroup) and group not in _why_not_followed:
            name, ranks = group.group_name, sorted(group_ranks, key=group_ranks.get)
            reason = native.track_group(name, ranks, _restart_count(), _backends(c10d, group))
            _why_not_followed[group] = reason and f"process group {name} is not followed: {reason}"


def track_groups(c10d: Any) -> None:
    """The source is on only while every group is followed, as a wait may hide in any other."""
    try:
        if not c10d.is_initialized():
            return
        native.join_as_rank(c10d.get_rank(), c10d.get_world_size())
        _track_new_groups(c10d)
        why_off = next(filter(None, _why_not_followed.values()), None)
    except Exception as error:
        why_off = f"cannot follow this PyTorch's process groups: {error!r}"
    native.set_source("collectives", why_off)
