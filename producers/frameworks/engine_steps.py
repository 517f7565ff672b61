"""Makes each batch that vLLM or SGLang runs a step, and a range with the batch's shape.

The engines emit their own step ranges only to a profiler, and with the shape in the name. These go
around the same work. native/offline/import/engine_steps.h does the same for an imported trace.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from gputrail.producers.frameworks import steps
from gputrail.producers.frameworks.serving_hooks import install, quietly
from gputrail.schemas import native

_last_step: int | None = None


def _begin_step(shape: dict[str, object]) -> native.Range:
    global _last_step
    # Where a trainer or the program counts steps too, as in reinforcement learning, they are its.
    before = native.current_step()
    if before in (None, _last_step):
        steps.step_automatically()
        if native.current_step() != before:
            _last_step = native.current_step()
            native.note_engine_step()
    return native.range("engine_step", attributes=shape)


def _begin_vllm_step(batch: Any) -> native.Range | None:
    tokens = batch.total_num_scheduled_tokens
    if not tokens:  # the worker is only told of requests that have finished
        return None
    scheduled, known = batch.num_scheduled_tokens, batch.scheduled_cached_reqs
    decodes = [scheduled[name] for name in known.req_ids if not known.is_context_phase(name)]
    return _begin_step(
        {
            "requests": len(scheduled),
            "tokens": tokens,
            "prefill_requests": len(scheduled) - len(decodes),
            "prefill_tokens": tokens - sum(decodes),
            "decode_requests": len(decodes),
            "decode_tokens": sum(decodes),
        }
    )


def _hook_vllm() -> None:
    worker = sys.modules["vllm.v1.worker.gpu_worker"].Worker
    plain = worker.annotate_profile

    @functools.wraps(plain)
    def annotate_profile(self: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        theirs = plain(self, scheduler_output, *args, **kwargs)
        ours = quietly("vllm", _begin_vllm_step, scheduler_output)
        return theirs if ours is None else _both(ours, theirs)

    worker.annotate_profile = annotate_profile


@contextmanager
def _both(outer: Any, inner: Any) -> Iterator[None]:
    with outer, inner:
        yield


def _begin_sglang_step(runner: Any, batch: Any) -> native.Range | None:
    if runner.is_draft_worker:  # it runs several times for one step of the model that is served
        return None
    mode = batch.forward_mode.name.removeprefix("TARGET_")
    shape = {"mode": mode, "requests": batch.batch_size}
    if mode == "EXTEND":
        shape["tokens"] = batch.extend_num_tokens or 0
    return _begin_step(shape)


def _hook_sglang() -> None:
    runner = sys.modules["sglang.srt.model_executor.model_runner"].ModelRunner
    plain = runner.forward

    @functools.wraps(plain)
    def forward(self: Any, forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
        with quietly("sglang", _begin_sglang_step, self, forward_batch) or nullcontext():
            return plain(self, forward_batch, *args, **kwargs)

    runner.forward = forward


def _install(package: str, hook: Callable[[], None]) -> None:
    native.note_engine_step()  # so that the wait for its first request is no stall
    install(package, hook)


def instrument_vllm() -> None:
    _install("vllm", _hook_vllm)


def instrument_sglang() -> None:
    _install("sglang", _hook_sglang)
