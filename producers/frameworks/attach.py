"""Which hook goes on when which library is imported. Each is loaded only then."""

from __future__ import annotations

from gputrail.producers.frameworks import other_profilers
from gputrail.producers.imports import when_imported


def _prepare_dynamo(_: object) -> None:
    from gputrail.producers.frameworks.dynamo import prepare

    prepare()


def _instrument_torch(_: object) -> None:
    from gputrail.producers.frameworks.torch_hooks import instrument_torch

    instrument_torch()


def _instrument_cupy(_: object) -> None:
    from gputrail.producers.frameworks.cupy_pool import instrument_cupy

    instrument_cupy()


def keep_out_of_the_way() -> None:
    """What a program needs as soon as it imports gputrail, whether or not it records."""
    when_imported("torch._dynamo", _prepare_dynamo)
    other_profilers.give_way()


def instrument_on_import() -> None:
    """What `gputrail run` adds to a program that knows nothing of gputrail."""
    when_imported("torch", _instrument_torch)
    when_imported("cupy", _instrument_cupy)
