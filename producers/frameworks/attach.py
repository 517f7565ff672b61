"""Which hook goes on when which library is imported. Each is loaded only then."""

from __future__ import annotations

from gputrail.producers.api import recording
from gputrail.producers.frameworks import other_profilers
from gputrail.producers.frameworks.imports import when_imported
from gputrail.schemas import native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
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


def _instrument_compiler(package: ModuleType) -> None:
    from gputrail.producers.frameworks.jit.attach import instrument_jit

    instrument_jit(package.__name__)


def _finish_in_workers(util: Any) -> None:
    """A forked worker ends in os._exit, which loses CUPTI's last kernels and looks like a death."""

    def stop() -> None:
        if native.cuda_is_initialised():
            recording.stop()
        else:
            native.end_captures()

    util.register_after_fork(util, lambda _: util.Finalize(None, stop, exitpriority=-1000))


def keep_out_of_the_way() -> None:
    """What a program needs as soon as it imports gputrail, whether or not it records."""
    when_imported("torch._dynamo", _prepare_dynamo)
    when_imported("multiprocessing.util", _finish_in_workers)
    when_imported("greenlet", lambda module: native.follow_greenlets(module.getcurrent))
    other_profilers.give_way()


def instrument_on_import() -> None:
    """What `gputrail run` adds to a program that knows nothing of gputrail."""
    when_imported("torch", _instrument_torch)
    when_imported("cupy", _instrument_cupy)
    for package in ("torch", "numba", "triton", "jax", "cupy"):
        when_imported(package, _instrument_compiler)
