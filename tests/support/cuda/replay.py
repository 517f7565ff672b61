"""Plays a trace's ranges and calls on their threads, with its work reported late and shuffled."""

import random
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import gputrail
from tests.support.cuda import gpu, kineto

KINDS = {"kernel": gpu.KERNEL, "gpu_memcpy": gpu.COPY, "gpu_memset": gpu.MEMSET}


def _report(event, shift):
    args = event["args"]
    fields = {name: args[name] for name in ("device", "stream", "bytes") if name in args}
    fields |= {name: tuple(args[name]) for name in ("grid", "block") if name in args}
    if copy := re.fullmatch(r"Memcpy (\w+) \((\w+) -> (\w+)\)", event["name"]):
        fields |= {"direction": gpu.DIRECTIONS[copy[1]], "source": gpu.MEMORIES.index(copy[2])}
    if memory := re.fullmatch(r"Mem.*?(\w+)\)", event["name"]):
        fields["to"] = gpu.MEMORIES.index(memory[1])
    correlation = (args["correlation"] + shift) % 2**32
    kind = KINDS[event["cat"]]
    gpu.report(correlation, event["name"], kind, event["start"], end_ns=event["end"], **fields)


def _act(action, event, shift):
    if action == "call":
        args = event["args"]
        gpu.call(args["cbid"], None, (args["correlation"] + shift) % 2**32)
    elif action == "pop":
        gputrail.pop_range()
    else:
        if step := re.fullmatch(r"ProfilerStep#(\d+)", event["name"]):
            gputrail.step(int(step[1]))
        gputrail.push_range(event["name"])


def replay(path):
    events, chance = kineto.read(path), random.Random(2)
    calls = sorted(e["args"]["correlation"] for e in events if e["cat"] == "cuda_runtime")
    shift = 2**32 - calls[len(calls) // 2]  # so that the ids wrap half way through
    unreported = defaultdict(list)
    for event in events:
        if event["cat"] in KINDS:
            unreported[event["args"]["correlation"]].append(event)

    main = next(event["pid"] for event in events if event["cat"] == "cuda_runtime")
    autograd = ThreadPoolExecutor(1, initializer=gpu.name_thread, initargs=["pt_autograd_0"])
    due = []
    for _, thread, action, event in kineto.host_actions(events):
        if thread == main:
            _act(action, event, shift)
        else:
            autograd.submit(_act, action, event, shift).result()
        if action == "call":
            due += unreported.pop(event["args"]["correlation"], [])
        if len(due) > 600:
            chance.shuffle(due)
            for _ in range(200):
                _report(due.pop(), shift)
            gpu.cupti.deliver()
    for event in due + [event for left in unreported.values() for event in left]:
        _report(event, shift)
