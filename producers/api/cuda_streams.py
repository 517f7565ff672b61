"""Finds the CUDA stream that a range's `stream=` or `device=True` means.

It imports no library and initialises none: one that the program has not used has no stream.
"""

import sys

from gputrail.producers.warning import warn_once
from gputrail.schemas import native

_ANY_DEVICE = -1

# The object that must stay alive, the stream's handle, and its device.
FoundStream = tuple[object, int, int]


def find_stream(asked: object) -> FoundStream | None:
    return _current() if asked is True else _describe(asked)


def _current() -> FoundStream | None:
    """Return PyTorch's or CuPy's current stream, preferring one that is not the default."""
    candidates = []
    torch_cuda = sys.modules.get("torch.cuda")
    if torch_cuda is not None and torch_cuda.is_initialized():
        candidates.append(_describe(torch_cuda.current_stream()))
    cupy_cuda = sys.modules.get("cupy.cuda")
    if cupy_cuda is not None and native.cuda_is_initialised():
        candidates.append(_describe(cupy_cuda.get_current_stream()))
    found = [stream for stream in candidates if stream is not None]
    return max(found, key=lambda stream: stream[1] != 0, default=(None, 0, _ANY_DEVICE))


def _describe(stream: object) -> FoundStream | None:
    if hasattr(stream, "cuda_stream"):  # PyTorch's
        handle, device = stream.cuda_stream, getattr(stream, "device_index", None)
    elif hasattr(stream, "ptr") and hasattr(stream, "wait_event"):  # CuPy's, and not its memory
        handle, device = stream.ptr, getattr(stream, "device_id", None)
    elif protocol := getattr(stream, "__cuda_stream__", None):
        handle, device = (protocol() if callable(protocol) else protocol)[1], None
    else:
        handle = device = None
    if not isinstance(handle, int):
        warn_once(
            "stream",
            "stream= takes a CuPy or PyTorch stream, or one with __cuda_stream__, so this "
            f"{type(stream).__name__} gives no stream time.",
        )
        return None
    return stream, handle, device if isinstance(device, int) and device >= 0 else _ANY_DEVICE
