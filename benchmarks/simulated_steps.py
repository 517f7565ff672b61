"""What one step of a simulated training job records: for a small model, and for a large one."""

import gzip
import json
import os
import random
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

MAIN, AUTOGRAD = "MainThread", "pt_autograd_0"

_LAUNCH_NS, _OPERATOR_NS = 9_000, 60_000
_SMALL_OPERATORS = {
    "qkv_proj": ("gemm_bf16_256x128", 420),
    "attention": ("flash_attention", 610),
    "out_proj": ("gemm_bf16_128x128", 170),
    "norm": ("rms_norm", 45),
    "mlp": ("gemm_bf16_256x256", 780),
}
_SMALL_LAYERS = 8
_KERNELS_A_LAYER = 12


@dataclass(frozen=True)
class Event:
    kind: str
    name: str
    start_ns: int
    end_ns: int
    thread: str
    parent: str  # the path of the range around it
    attributes: dict[str, object]
    call: int = 0  # the same for a kernel and its launch


@dataclass(frozen=True)
class Kernel:
    name: str
    microseconds: float
    attributes: dict[str, object] = field(default_factory=dict)


class _Step:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.thread, self.host_ns, self._gpu_ns = MAIN, 1_500_000, 0
        self.close("train_step/load_batch", 0)
        self._memory("alloc", 21 << 30)

    def close(self, path: str, began_ns: int, **more: object) -> None:
        parent, _, name = path.rpartition("/")
        self._add("range", name, began_ns, self.host_ns, parent, 0, path=path, **more)

    def launch(self, path: str, kernel: Kernel, stream: int = 7) -> None:
        call, called = len(self.events) + 1, self.host_ns + 20_000
        self._add("runtime", "cudaLaunchKernel", called, called + _LAUNCH_NS, path, call, path=path)
        start = max(self._gpu_ns, called + _LAUNCH_NS) + 2000
        end = start + int(kernel.microseconds * 1000)
        where = {"path": path, "device": 0, "stream": stream} | kernel.attributes
        self._add("kernel", kernel.name, start, end, path, call, **where)
        self.host_ns += _OPERATOR_NS
        self.close(path, self.host_ns - _OPERATOR_NS)
        self.host_ns += 150_000
        self._gpu_ns = end if stream == 7 else self._gpu_ns

    def finish(self) -> list[Event]:
        self.thread = MAIN
        self.launch("train_step/optimiser", Kernel("fused_adam", 1400))
        self._memory("free", 18 << 30)
        waited_ns, self.host_ns = self._gpu_ns - self.host_ns, self._gpu_ns + 50_000
        self.close("train_step", 0, self_ns=waited_ns)
        return self.events

    def _memory(self, kind: str, in_use: int) -> None:
        sizes = {"bytes": 3 << 30, "in_use_bytes": in_use, "address": 4096, "device": 0}
        self._add(kind, "activations", self.host_ns, self.host_ns, "train_step", 0, **sizes)

    def _add(
        self, kind: str, name: str, start: int, end: int, parent: str, call: int, **more: object
    ) -> None:
        self.events.append(Event(kind, name, start, end, self.thread, parent, more, call))


@cache
def small_step() -> list[Event]:
    """289 spans of 32 nodes, on one thread."""
    step = _Step()
    for phase, scale in (("forward", 0.6), ("backward", 1.1)):
        began = step.host_ns
        for layer in range(_SMALL_LAYERS):
            layer_began, path = step.host_ns, f"train_step/{phase}/layer{layer}"
            for operator, (name, microseconds) in _SMALL_OPERATORS.items():
                step.launch(f"{path}/{operator}", Kernel(f"{name}_{phase}", microseconds * scale))
            if phase == "backward":
                step.launch(f"{path}/all_reduce", Kernel("ncclDevKernel_AllReduce", 500), 20)
            step.close(path, layer_began, self_ns=750_000)
        step.close(f"train_step/{phase}", began, self_ns=0)
    return step.finish()


@cache
def large_step() -> list[Event]:
    """Some 3,600 spans of 300 nodes, on two threads. Each launch has a path of its own."""
    step, kernels = _Step(), _recorded_kernels() or _made_up_kernels()
    third = len(kernels) // 3
    for phase, thread, own in [
        ("forward", MAIN, kernels[:third]),
        ("backward", AUTOGRAD, kernels[third:]),
    ]:
        step.thread, began = thread, step.host_ns
        for layer, first in enumerate(range(0, len(own), _KERNELS_A_LAYER)):
            layer_began, path = step.host_ns, f"train_step/{phase}/layer{layer}"
            for number, kernel in enumerate(own[first : first + _KERNELS_A_LAYER]):
                step.launch(f"{path}/{phase}_operator{number}", kernel)
            step.close(path, layer_began, self_ns=750_000)
        step.close(f"train_step/{phase}", began, self_ns=0)
    return step.finish()


def kernels_origin() -> str:
    return "recorded kernels" if os.environ.get("GPUTRAIL_TEST_TRACES") else "made-up kernels"


def _recorded_kernels() -> list[Kernel]:
    if not (folder := os.environ.get("GPUTRAIL_TEST_TRACES")):
        return []
    with gzip.open(Path(folder, "kineto", "multirank-rank0.json.gz")) as file:
        events = [event for event in json.load(file)["traceEvents"] if event.get("cat") == "kernel"]
    return [
        Kernel(
            event["name"],
            event["dur"],
            {key: ",".join(map(str, event["args"][key])) for key in ("grid", "block")},
        )
        for event in sorted(events, key=lambda event: event["ts"])
    ]


def _made_up_kernels() -> list[Kernel]:
    """As many as the recording has, with as many names of about the same length."""
    chance = random.Random(1)
    functor = "at::native::BinaryFunctor<float, float, float, at::native::Functor{}<float> >"
    arguments = [f"{functor.format(number)}, at::detail::Array<char*, 3>" for number in range(194)]
    names = [f"void at::native::vectorized_elementwise_kernel<4, {a}>(int, {a})" for a in arguments]
    return [
        Kernel(
            chance.choice(names),
            chance.lognormvariate(4.2, 2),
            {"grid": f"{2 ** chance.randrange(14)},1,1", "block": "128,1,1"},
        )
        for _ in range(1154)
    ]
