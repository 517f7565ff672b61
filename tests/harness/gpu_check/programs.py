"""The programs of hazards.py. Each loads one library, and launches 50 kernels in a range."""

import json
import os
import sys
import threading
import time

import gputrail
from gputrail.schemas import native


def measure(launch, wait):
    launch(), wait()
    with gputrail.range("measured"):
        for _ in range(50):
            launch()
        wait()
    print(json.dumps({"process": native.current_process()}), flush=True)


def cupy_alone():
    import cupy

    values = cupy.ones(8)
    measure(lambda: cupy.sin(values), cupy.cuda.Device().synchronize)


def numba_alone():
    import numpy as np

    np.row_stack = np.vstack  # which numba-cuda needs, and NumPy 2.5 lacks
    from numba import cuda

    @cuda.jit
    def count(values):
        values[cuda.threadIdx.x] += 1

    values = cuda.to_device(np.zeros(8))
    measure(lambda: count[1, 8](values), cuda.synchronize)


def jax_alone():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    values, sine = [jax.numpy.ones(1024)], jax.jit(jax.numpy.sin)
    measure(lambda: values.append(sine(values[-1])), lambda: values[-1].block_until_ready())


def _torch():
    import torch

    value = torch.zeros(8, device="cuda")
    return torch, lambda: value.add_(1), torch.cuda.synchronize


def started_late():
    _, launch, wait = _torch()
    launch(), wait()
    gputrail.start()
    measure(launch, wait)


def threads_and_forks():
    torch, launch, wait = _torch()

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()), gputrail.range(f"thread {number}"):
            for _ in range(5000):
                launch()

    threads = [threading.Thread(target=work, args=[number]) for number in range(8)]
    for thread in threads:
        thread.start()
    options = {"num_workers": 4, "pin_memory": True, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(torch.ones(64, 1024), 4, **options)
    for _ in range(3):
        assert sum(batch.cuda(non_blocking=True).sum() for batch in loader) == 64 * 1024
    for thread in threads:
        thread.join()
    measure(launch, wait)


def busy_at_exit():
    torch, launch, wait = _torch()
    matrix = torch.randn(8192, 8192, device="cuda")
    measure(launch, wait)
    for _ in range(100):
        matrix @ matrix


def killed():
    _, launch, wait = _torch()
    measure(launch, wait)
    time.sleep(1)
    launch()
    os.kill(os.getpid(), 9)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
