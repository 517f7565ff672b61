"""The checks, most valuable first, in parts that each fit in 8 minutes with a build."""

from tests.harness.gpu_check.checks import (
    capture,
    compiles,
    counts,
    device_readings,
    hazards,
    nccl,
    other_profilers,
    other_runtimes,
    overhead,
    soak,
)
from tests.harness.gpu_check.schedule import Check

PARTS = {
    1: [
        Check("decoding", overhead.decoding, 115),
        Check("launches", overhead.launches, 65),
        Check("training", overhead.training, 115),
        Check("nccl", nccl.paths, 15, needs=("nccl",)),
        Check("counts", counts.of_torch, 35),
    ],
    2: [
        Check("nccl_ranks", nccl.two_ranks, 30, needs=("nccl",)),
        Check("soak", soak.default_mode, 100),
        Check("graph_soak", soak.graph_kernels, 90),
        Check("after_stop", overhead.after_stop, 60),
        Check("later_profiler", other_profilers.later, 45),
        Check("full_buffers", hazards.full_buffers, 25),
        Check("malloc_async", hazards.malloc_async, 10),
    ],
    3: [
        Check("used_memory", device_readings.used_memory, 15, needs=("nvidia-smi",)),
        Check("cupti_by_runtime", other_runtimes.cupti_by_runtime, 3, needs=("cc", "pip_cupti")),
        Check("cupti_by_package", other_runtimes.cupti_by_package, 3, needs=("cc", "pip_cupti")),
        Check("nvml_forks", device_readings.forks, 20),
        Check("earlier_profiler", other_profilers.earlier, 20),
        Check("shared_cupti", other_profilers.shared, 5),
        Check("cuspy", other_profilers.cuspy, 25, needs=("cupti-python",)),
        Check("graphs_survive", hazards.graphs_survive, 20),
        Check("started_late", hazards.started_late, 10),
        Check("threads", hazards.threads_and_forks, 15),
        Check("rough_ends", hazards.rough_ends, 25),
        Check("capture", capture.all_profilers, 15),
        Check("cuda_program", other_runtimes.cuda_program, 20, needs=("nvcc",)),
        Check("jax", other_runtimes.jax, 30, needs=("jax",)),
        Check("cupy", counts.of_cupy, 35, needs=("cupy",)),
        Check("numba", other_runtimes.numba, 15, needs=("numba-cuda",)),
        Check("triton_compiles", compiles.of_triton, 40, needs=("triton",)),
        Check("cupy_compiles", compiles.of_cupy, 10, needs=("cupy",)),
        Check("forced_reset", other_profilers.forced_reset, 30),  # last, as it may crash its job
    ],
}
CHECKS = {check.name: check for part in PARTS.values() for check in part}


def describe():
    return "\n".join(
        f"part {number}: {' '.join(check.name for check in part)}" for number, part in PARTS.items()
    )
