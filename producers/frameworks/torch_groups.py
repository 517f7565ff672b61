"""Follows the making and destroying of process groups, and describes them for reports of stalls."""

import os
import re
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from gputrail.producers.frameworks.dynamo import never_compile
from gputrail.producers.frameworks.import_hook import when_imported
from gputrail.producers.frameworks.replacing import replace_everywhere
from gputrail.schemas import native

# It is given the module torch.distributed.distributed_c10d, and must not raise.
Listener = Callable[[Any], None]

# Older releases lack the last two.
_CHANGE_GROUPS = (
    *("init_process_group", "destroy_process_group", "_new_group_with_tag"),
    *("split_group", "shrink_group"),
)
_BUFFER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_FIRST_WITH_RECORDER_ON = (2, 9)
# Earlier dumps ask about a collective's CUDA events after they let go of the lock that keeps those
# alive. That is safe only while NCCL's cache keeps all events, as it does by default.
_FIRST_WITH_LOCKED_DUMP = (2, 16)
_EVENT_CACHE = "TORCH_NCCL_CUDA_EVENT_CACHE"


def torch_release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", sys.modules["torch"].__version__)[:2]))


def _why_recorder_is_off() -> str | None:
    frees_events = os.environ.get(_EVENT_CACHE, "").lower() in ("0", "n", "no", "f", "false")
    if frees_events and torch_release() < _FIRST_WITH_LOCKED_DUMP:
        return f"with {_EVENT_CACHE} off, reading it could crash this release of PyTorch"
    for name in _BUFFER_SIZES:
        if size := os.environ.get(name):
            return f"{name} is 0" if size.strip() == "0" else None
    if torch_release() < _FIRST_WITH_RECORDER_ON:
        return f"this release of PyTorch has it on only with {_BUFFER_SIZES[1]}=2000"
    return None


def describe_groups(c10d: Any) -> None:
    try:
        if not c10d.is_initialized():
            native.set_process_groups(None)
            return
        groups = [
            (
                c10d._world.pg_names[group],
                getattr(group, "group_desc", "") if group._device_types else "",  # or it raises
                sorted(ranks, key=ranks.get),
                str(c10d._world.pg_backend_config.get(group, "")),
            )
            for group, ranks in list(c10d._world.pg_group_ranks.items())
            if isinstance(group, c10d.ProcessGroup)  # or else this rank is not in it
        ]
        native.set_process_groups(groups, _why_recorder_is_off())
    except Exception as error:
        native.set_source("flight_recorder", f"cannot list this PyTorch's groups: {error!r}")


def _followed(listeners: list[Listener], c10d: Any, change: Callable[..., Any]) -> Any:
    @wraps(change)
    def change_groups(*args: Any, **kwargs: Any) -> Any:
        if describe_groups in listeners and not c10d.is_initialized():
            native.set_process_groups([])  # it may hang while it waits for the other ranks
        result = None
        try:
            result = change(*args, **kwargs)
            return result
        finally:
            # A large job makes thousands of groups, and gets a number for each that it is not in.
            if not isinstance(result, int):
                for listener in listeners:
                    listener(c10d)

    return change_groups


def install(listeners: list[Listener], c10d: Any) -> None:
    """Call this once. Each listener is called now, and after each change to the groups."""

    def hide_from_dynamo(_: object) -> None:
        never_compile(_followed(listeners, c10d, len), nor_its_callees=False)
        for listener in listeners:
            never_compile(listener, nor_its_callees=True)

    when_imported("torch._dynamo", hide_from_dynamo)
    changes = [getattr(c10d, name) for name in _CHANGE_GROUPS if hasattr(c10d, name)]
    replace_everywhere({id(change): _followed(listeners, c10d, change) for change in changes})
    for listener in listeners:
        listener(c10d)
