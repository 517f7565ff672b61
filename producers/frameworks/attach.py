"""Says which hook goes on when a library is imported. A hook's module is loaded only then."""

from __future__ import annotations

from gputrail.producers.api import recording
from gputrail.producers.frameworks import other_profilers, phases
from gputrail.producers.frameworks.import_hook import when_imported
from gputrail.schemas import native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# What `gputrail run` turns on. Each package has a module in this folder, and a function to call.
FRAMEWORK_HOOKS = {
    "torch": ("torch_hooks", "instrument_torch"),
    "cupy": ("cupy_hooks", "instrument_cupy"),
    "transformers.generation.utils": ("transformers_generate", "instrument_generate"),
    "vllm.v1.worker.gpu_worker": ("engine_steps", "instrument_vllm"),
    "sglang.srt.model_executor.model_runner": ("engine_steps", "instrument_sglang"),
}
# These are the packages in COMPILERS, which is too slow to import in every process.
COMPILER_PACKAGES = ("torch", "numba", "triton", "jax", "cupy")


def _call_on_import(package: str, module: str, function: str, *args: str) -> None:
    def call(_: object) -> None:
        getattr(__import__(f"{__package__}.{module}", fromlist=[function]), function)(*args)

    when_imported(package, call)


def _finish_in_workers(util: Any) -> None:
    """A forked worker ends in os._exit, which loses CUPTI's last kernels and looks like a death."""

    def stop() -> None:
        if native.cuda_is_initialised():
            recording.stop()
        else:
            native.end_captures()

    util.register_after_fork(util, lambda _: util.Finalize(None, stop, exitpriority=-1000))


def _follow_torch_on_import() -> None:
    _call_on_import("torch", "torch_hooks", "instrument_phases")
    _call_on_import("torch", "torch_hooks", "instrument_collectives")
    # Not left until torch is imported, which may be in the middle of the import of one of these.
    for library in phases.IN_LIBRARIES:
        _call_on_import(library, "torch_hooks", "instrument_library", library)


def install_compatibility_hooks() -> None:
    """Add the hooks that a program needs once it imports gputrail, whether or not it records."""
    _call_on_import("torch._dynamo", "dynamo", "prepare")
    when_imported("multiprocessing.util", _finish_in_workers)
    when_imported("greenlet", lambda module: native.follow_greenlets(module.getcurrent))
    other_profilers.install()
    recording.at_first_start.append(_follow_torch_on_import)


def instrument_on_import() -> None:
    """Add the hooks that `gputrail run` gives a program that knows nothing of gputrail."""
    for package, (module, function) in FRAMEWORK_HOOKS.items():
        _call_on_import(package, module, function)
    for package in COMPILER_PACKAGES:
        _call_on_import(package, "jit.attach", "instrument_jit", package)
