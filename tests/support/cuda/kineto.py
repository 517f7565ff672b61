"""Reads what a replay needs from a trace of PyTorch's profiler, and makes up such a trace."""

import gzip
import json
import random
from decimal import Decimal

WORK = {"kernel": "kernel", "gpu_memcpy": "memcpy", "gpu_memset": "memset"}


def read(path):
    """The ranges, calls and GPU work, each with exact `start` and `end` in nanoseconds."""
    with gzip.open(path) as file:
        trace = json.load(file, parse_float=Decimal)
    wanted = {"user_annotation", "cuda_runtime", *WORK}
    events = [event for event in trace["traceEvents"] if event.get("cat") in wanted]
    for event in events:
        event["start"] = int(event["ts"] * 1000) + trace.get("baseTimeNanoseconds", 0)
        event["end"] = event["start"] + int(event["dur"] * 1000)
    return events


def host_actions(events):
    """(time, thread, action, event) in order: "call", or a range's "push" and "pop"."""
    actions = []
    for event in events:
        if event["cat"] == "cuda_runtime":
            actions.append((event["start"], 2, 0, event["tid"], "call", event))
        elif event["cat"] == "user_annotation" and event["end"] > event["start"]:
            actions.append((event["start"], 1, -event["end"], event["tid"], "push", event))
            actions.append((event["end"], 0, -event["start"], event["tid"], "pop", event))
    return [(action[0], *action[3:]) for action in sorted(actions, key=lambda action: action[:3])]


def make_up(path):
    """Three steps with a backward thread, graphs, overlapping streams and work with no launch."""
    chance, events, now = random.Random(1), [], 1_700_000_000_000_000

    def add(category, name, tid, start, duration, **args):
        event = {"cat": category, "name": name, "pid": 1, "tid": tid, "ts": start, "dur": duration}
        events.append(event | {"args": args})

    def work(correlation):
        category, name = chance.choice(
            [
                ("kernel", "gemm"),
                ("kernel", "void relu<float>(float*)"),
                ("kernel", "ncclKernel_Sum"),
                ("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)"),
                ("gpu_memset", "Memset (Device)"),
            ]
        )
        where = {"device": 0, "stream": chance.choice([7, 20]), "correlation": correlation}
        add(category, name, 7, now + chance.randrange(-5, 300), chance.randrange(30), **where)

    work(5)
    for step in (1, 2, 3):
        add("user_annotation", f"ProfilerStep#{step}", 1, now, 9000)
        for name, tid in [("forward", 1), ("backward", 2), ("optimiser", 1)]:
            add("user_annotation", name, 1, now + 1, 2900)
            if tid == 2:
                add("user_annotation", "nccl:all_reduce", 2, now + 1000, 500)
            for _ in range(30):
                now += 95
                is_graph = chance.random() < 0.1
                call, cbid = ("cudaGraphLaunch", 311) if is_graph else ("cudaLaunchKernel", 211)
                add("cuda_runtime", call, tid, now, 4, cbid=cbid, correlation=now % 10**6)
                for _ in range(40 if is_graph else 1):
                    work(now % 10**6)
            now += 150
    with gzip.open(path, "wt") as file:
        json.dump({"traceEvents": events}, file)
    return path
