"""One workload in one mode. It prints its answer as JSON."""

import json
import statistics
import sys
import tempfile
import time

import torch

STEPS = 20


def synchronise():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def begin_profile():
    profile = torch.profiler.profile(activities=torch.profiler.supported_activities())
    profile.start()
    synchronise(), time.sleep(0.05)  # it drops kernels that seem to lie outside its window
    return profile


def end_profile(profile):
    """Each kernel that it saw, as its name and nanoseconds."""
    time.sleep(0.05)
    profile.stop()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        with open(f"{folder}/trace.json") as file:
            events = json.load(file)["traceEvents"]
    return [(e["name"], round(e["dur"] * 1000)) for e in events if e.get("cat") == "kernel"]


def describe():
    import cupy

    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU")
    driver = cupy.cuda.runtime.driverGetVersion()
    versions = f"PyTorch {torch.__version__}, CuPy {cupy.__version__}"
    return {"machine": f"{torch.cuda.get_device_name()}, driver for CUDA {driver}, {versions}"}


def median_step_ns(step, steps):
    times = []
    for _ in range(steps + 5):
        began = time.perf_counter_ns()
        step(), synchronise()
        times.append(time.perf_counter_ns() - began)
    return statistics.median(times[5:])


def overhead(workloads):
    return {
        "gpu_bound_ns": median_step_ns(workloads.gpu_bound(), 40),
        "transformer_ns": median_step_ns(workloads.transformer(), 20),
        "launch_ns": median_step_ns(workloads.launch_bound(), 100) / workloads.LAUNCHES,
    }


def soak(workloads):
    replay = workloads.long_graph()
    replay(), synchronise()
    free_before, kernels, until = torch.cuda.mem_get_info()[0], 0, time.monotonic() + 70
    while kernels < 30_000_000 and time.monotonic() < until:
        for _ in range(10):
            replay()
        synchronise()
        kernels += 10 * workloads.LAUNCHES
    return {"kernels": kernels, "grown_bytes": free_before - torch.cuda.mem_get_info()[0]}


def compare(workload, mode, early_profile):
    import gputrail

    def run(name, steps=STEPS):
        with gputrail.range(name):
            for _ in range(steps):
                step()
            synchronise()

    if early_profile:
        gputrail.start()
    step = workload()
    run("warm-up", 3)
    if mode in ("recorded", "recorded-then-profiler"):
        run("measured")
        time.sleep(1.5)  # for the readings
        run("again", 1)
    if mode == "recorded":
        return {}
    profile = early_profile or begin_profile()
    run("profiled")
    kernels = end_profile(profile)
    run("after")
    return {"profiled": kernels}


def main(name, mode):
    early_profile = (
        begin_profile() if mode == "profiler-first" else None
    )  # before gputrail is there
    from gputrail.schemas import native
    from tests.harness.gpu_check import workloads

    if name == "describe":
        answer = describe()
    elif name == "compiles":
        from tests.harness.gpu_check.compiles import compile_and_launch

        answer = compile_and_launch()
    elif name in ("overhead", "soak"):
        answer = {"overhead": overhead, "soak": soak}[name](workloads)
    elif name == "captured":
        from tests.harness.gpu_check.captured import capture_training

        answer = capture_training(workloads)
    else:
        answer = compare(getattr(workloads, name), mode, early_profile)
    print(json.dumps(answer | {"process": native.current_process()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
