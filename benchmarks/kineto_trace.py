"""A training trace of any size, laid out and mixed as PyTorch's profiler writes one."""

import json
import random
from collections.abc import Iterator
from pathlib import Path

_PID, _AUTOGRAD, _STREAM = 2910249, 2919752, 7
_LAYERS_PER_STEP = 900
_OPERATORS = [f"aten::operator_{number}" for number in range(150)]
_KERNELS = [
    f"void at::native::elementwise_kernel_{number}<128, 2, at::native::Functor<float>, "
    "at::detail::Array<char*, 3> >(int, at::native::Functor<float>, at::detail::Array<char*, 3>)"
    for number in range(200)
]


class _Job:
    def __init__(self) -> None:
        self.kernels = self.kernel_ns = 0
        self._chance, self._model = random.Random(1), random.Random()
        self._host_ns = self._gpu_ns = 4_458_676_522_690_655
        self._ids = 0

    def step(self, number: int) -> Iterator[str]:
        began = self._host_ns
        self._model.seed(2)  # each step does the same work, in times of its own
        for layer in range(_LAYERS_PER_STEP):
            yield from self._operator(_PID if layer < _LAYERS_PER_STEP / 2 else _AUTOGRAD, 3)
        yield self._host("user_annotation", f"ProfilerStep#{number}", _PID, began, {})

    def _operator(self, thread: int, depth: int) -> Iterator[str]:
        began = self._pass()
        if depth:
            yield from self._operator(thread, depth - 1)
        else:
            yield from self._launch(thread)
        numbers = {"Record function id": self._ids, "Ev Idx": self._ids}
        if depth > 1:
            numbers |= {"Sequence number": self._ids // 7, "Fwd thread id": int(thread != _PID)}
        yield self._host("cpu_op", self._model.choice(_OPERATORS), thread, began, numbers)

    def _launch(self, thread: int) -> Iterator[str]:
        for name, phase in (("cudaStreamGetPriority", "f"), ("cudaLaunchKernel", "s")):
            began, call = self._pass(), self._ids + 1
            yield self._host(
                "cuda_runtime", name, thread, began, {"cbid": 211, "correlation": call}
            )
            yield _arrow(phase, call, _PID, thread, began)
        start = max(self._gpu_ns, self._host_ns) + self._chance.randrange(1000, 3000)
        duration = int(self._chance.lognormvariate(10, 1))
        self._gpu_ns = start + duration
        self.kernels, self.kernel_ns = self.kernels + 1, self.kernel_ns + duration
        arguments = (
            f'"External id": {call}, "queued": 0, "device": 0, "context": 1, "stream": {_STREAM}, '
            f'"correlation": {call}, "registers per thread": 40, "shared memory": 400, '
            '"blocks per SM": 4.740741, "warps per SM": 75.851852, "grid": [512, 1, 1], '
            '"block": [512, 1, 1], "est. achieved occupancy %": 75'
        )
        name = self._model.choice(_KERNELS)
        yield _complete("kernel", name, 0, _STREAM, start, duration, arguments)
        yield _arrow("f", call, 0, _STREAM, start)

    def _host(self, category: str, name: str, thread: int, began: int, more: dict[str, int]) -> str:
        self._ids += 1
        numbers = {"External id": self._ids} | more
        arguments = ", ".join(f'"{key}": {number}' for key, number in numbers.items())
        return _complete(category, name, _PID, thread, began, self._pass() - began, arguments)

    def _pass(self) -> int:
        self._host_ns += self._chance.randrange(500, 8000)
        return self._host_ns


def _us(ns: int) -> str:
    return f"{ns // 1000}.{ns % 1000:03}"


def _complete(category: str, name: str, pid: int, tid: int, at: int, ns: int, args: str) -> str:
    return (
        f'  {{\n    "ph": "X", "cat": "{category}", "name": "{name}", "pid": {pid}, "tid": {tid},\n'
        f'    "ts": {_us(at)}, "dur": {_us(ns)},\n    "args": {{\n      {args}\n    }}\n  }},\n'
    )


def _arrow(phase: str, call: int, pid: int, tid: int, at: int) -> str:
    return (
        f'  {{\n    "ph": "{phase}", "id": {call}, "pid": {pid}, "tid": {tid}, "ts": {_us(at)},\n'
        '    "cat": "ac2g", "name": "ac2g", "bp": "e"\n  },\n'
    )


def write(path: Path, size: int) -> tuple[int, int]:
    """Whole steps, until it has `size` bytes. Returns the kernels' number and total time."""
    job, steps = _Job(), 0
    last = {"name": "process_name", "ph": "M", "pid": _PID, "tid": 0, "args": {"name": "python3"}}
    with path.open("w") as file:
        file.write('{\n"schemaVersion": 1,\n"distributedInfo": {"backend": "nccl", "rank": 0},\n')
        file.write('"traceEvents": [\n')
        while file.tell() < size:
            file.write("".join(job.step(steps := steps + 1)))
        file.write(f'  {json.dumps(last)}\n],\n"baseTimeNanoseconds": 1711964646000000000\n}}\n')
    return job.kernels, job.kernel_ns
