"""Hands each new process group to native/sources/collectives, which records its collectives."""

from typing import Any
from weakref import WeakKeyDictionary

from gputrail.producers.frameworks.torch_groups import torch_release
from gputrail.schemas import native

# A symbol's name has a method's parameters, but not its return type or its class's bases. A change
# in those would crash the job, so only the releases in which they are known are followed.
_OLDEST_RELEASE, _NEWEST_RELEASE = (2, 4), (2, 16)

_why_not_followed: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()  # by group


def _backends(c10d: Any, group: Any) -> dict[int, bool]:
    """The address of each, and whether the Flight Recorder takes its numbers from that backend.

    It asks only for those that the group has. With TORCH_SHOW_CPP_STACKTRACES, each of PyTorch's
    errors prints a warning and runs addr2line, even if it is caught.
    """
    recording_themselves = getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", None)  # or else all do
    names = dict(pair.split(":", 1) for pair in c10d._world.pg_backend_config[group].split(","))
    backends = {}
    for device in group._device_types:
        name = names[device.type]
        address = group._backend_id(
            c10d.Backend.backend_type_map.get(name, group.BackendType.CUSTOM)
        )
        backends[address] = recording_themselves is None or name in recording_themselves
    return backends


def _track(c10d: Any, group: Any, group_ranks: dict[int, int]) -> str | None:
    name = c10d._world.pg_names[group]  # a group that is written in Python may not know its own
    try:
        ranks = sorted(group_ranks, key=group_ranks.__getitem__)
        reason = native.track_group(name, ranks, _backends(c10d, group))
    except Exception as error:
        reason = repr(error)
    return reason and f"process group {name} is not followed: {reason}"


def _track_new_groups(c10d: Any) -> str | None:
    """Returns why some group is not followed."""
    if not _OLDEST_RELEASE <= torch_release() <= _NEWEST_RELEASE:
        oldest, newest = (".".join(map(str, end)) for end in (_OLDEST_RELEASE, _NEWEST_RELEASE))
        return f"they are known to be safe to follow only in PyTorch {oldest} to {newest}"
    for group, group_ranks in list(c10d._world.pg_group_ranks.items()):
        # A number stands in for a group that this rank is not in.
        if isinstance(group, c10d.ProcessGroup) and group not in _why_not_followed:
            _why_not_followed[group] = _track(c10d, group, group_ranks)
    return next(filter(None, _why_not_followed.values()), None)


def track_groups(c10d: Any) -> None:
    """The source is on only while every group is followed, as a wait may hide in any other."""
    try:
        if not c10d.is_initialized():
            return
        native.join_as_rank(c10d.get_rank(), c10d.get_world_size())
        why_off = _track_new_groups(c10d)
    except Exception as error:
        why_off = f"cannot follow this PyTorch's process groups: {error!r}"
    native.set_source("collectives", why_off)
