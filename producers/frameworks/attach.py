"""Which hook goes on when which library is imported. Each is loaded only then."""

from __future__ import annotations

from gputrail import _native
from gputrail.producers import recording
from gputrail.producers.frameworks import other_profilers
from gputrail.producers.imports import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _prepare_dynamo(_: object) -> None:
    from gputrail.producers.frameworks.dynamo import prepare

    prepare()


def _instrument_torch(_: object) -> None:
    from gputrail.producers.frameworks.torch_hooks import instrument_torch

    instrument_torch()


def _instrument_cupy(_: object) -> None:
    from gputrail.producers.frameworks.cupy_pool import instrument_cupy

    instrument_cupy()


def _stop_in_workers_that_use_cuda(util: Any) -> None:
    """A forked worker ends in os._exit, and CUPTI would take its last kernels along."""

    def stop() -> None:
        if _native.cuda_is_initialised():
            recording.stop()

    util.register_after_fork(util, lambda _: util.Finalize(None, stop, exitpriority=-1000))


def keep_out_of_the_way() -> None:
    """What a program needs as soon as it imports gputrail, whether or not it records."""
    when_imported("torch._dynamo", _prepare_dynamo)
    when_imported("multiprocessing.util", _stop_in_workers_that_use_cuda)
    other_profilers.give_way()


def instrument_on_import() -> None:
    """What `gputrail run` adds to a program that knows nothing of gputrail."""
    when_imported("torch", _instrument_torch)
    when_imported("cupy", _instrument_cupy)
