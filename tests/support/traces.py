"""Trace files for tests: real recordings if there are any, and made-up ones."""

import json
import logging
import os
from pathlib import Path

from gputrail.app.import_files import import_files
from gputrail.schemas.config.settings import load_settings

REAL = Path(os.environ.get("GPUTRAIL_TEST_TRACES") or "").resolve()

BASE_NS = 1_751_410_836_000_000_000


def import_traces(*paths, service=None, version=None):
    """As the command does. Returns how many failed, and what it said."""
    said, log = [], logging.getLogger("gputrail.app.import_files")
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    log.addHandler(handler), log.setLevel(logging.INFO)
    try:
        failures = import_files(load_settings(), list(paths), service, version, lambda *_: None)
    finally:
        log.removeHandler(handler)
    return failures, "\n".join(said)


def event(category, name, ts, dur, tid=10, pid=10, **args):
    named = {key.replace("_", " "): value for key, value in args.items()}
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": pid,
        "tid": tid,
        "ts": ts,
        "dur": dur,
        "args": named,
    }


def launch(correlation, ts, name, starts, dur, tid=10, category="kernel", **args):
    where = {"device": 1, "stream": 7, "correlation": correlation}
    return [
        event("cuda_runtime", "cudaLaunchKernel", ts, 2, tid, correlation=correlation, cbid=211),
        {
            "ph": "s",
            "id": correlation,
            "pid": 10,
            "tid": tid,
            "ts": ts,
            "cat": "ac2g",
            "name": "ac2g",
        },
        event(category, name, starts, dur, 7, 1, **where, **args),
    ]


def memory(ts, size, address, total):
    args = {
        "Bytes": size,
        "Addr": address,
        "Total Allocated": total,
        "Device Type": 1,
        "Device Id": 1,
    }
    return {
        "ph": "i",
        "cat": "cpu_instant_event",
        "name": "[memory]",
        "pid": 10,
        "tid": 10,
        "ts": ts,
        "args": args,
    }


def pytorch_trace():
    """One step, with something of each kind that PyTorch's profiler writes."""
    events = [
        event("cpu_op", "AddmmBackward0", 510, 50, tid=11, Fwd_thread_id=1, Sequence_number=3),
        event("user_annotation", "ProfilerStep#4", 100.001, 899.999, External_id=1),
        event("python_function", "train.py(7): step", 90, 1000),
        event("python_function", "<built-in method linear of type object at 0x7f12ab>", 110, 95),
        event("python_function", "nn.Module: Linear_0", 105, 105),
        event("cpu_op", "aten::addmm", 120, 80, Input_Dims=[[5], [3, 4], [4, 5]], Ev_Idx=9),
        event("user_annotation", "backward/all", 500, 100),
        memory(125, 512, 4096, 10_512),
        memory(700, -512, 4096, 10_000),
        *launch(21, 130, "void gemm<float>(int)", 125.5, 10.25, grid=[4, 1, 1], block=[64, 1, 1]),
        *launch(22, 502, "Memset (Device)", 505, 1, category="gpu_memset", bytes=64),
        *launch(23, 520, "ncclKernel_AllReduce", 1500, 30, tid=11, Process_Group_Name="0"),
        event(
            "kernel", "launched before the trace", 95, 5, 7, 1, device=1, stream=7, correlation=2
        ),
        event("cuda_sync", "Stream Sync", 125, 2000, 7, 1, device=1, stream=7, correlation=24),
        event("gpu_user_annotation", "ProfilerStep#4", 125.5, 1404.5, 7, 1, External_id=1),
        event("cpu_op", "aten::after_the_step", 1001, 1),
        {
            "ph": "M",
            "name": "thread_name",
            "pid": 10,
            "tid": 10,
            "args": {"name": "thread 10 (python)"},
        },
        {"ph": "M", "name": "process_name", "pid": 10, "tid": 0, "args": {"name": "python3"}},
        event("Trace", "PyTorch Profiler (0)", 0, 3000, "PyTorch Profiler", "Spans"),
        {"ph": "i", "name": "Record Window End", "pid": "", "tid": "", "ts": 3000},
    ]
    return {
        "schemaVersion": 1,
        "distributedInfo": {"backend": "nccl", "rank": 3, "pg_config": [{"ranks": [0, 1]}]},
        "traceEvents": events,
        "baseTimeNanoseconds": BASE_NS,
    }


def write(path, trace, **options):
    path.write_text(json.dumps(trace, **options))
    return path
