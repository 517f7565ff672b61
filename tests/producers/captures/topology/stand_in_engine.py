"""Stands in for vLLM or SGLang: their profile endpoints, their file names, a process a rank.

With --torch the files are torch.profiler's own. A fault is `RANK:WINDOW:WHAT` or `PATH:CALL:WHAT`.
"""

import argparse
import gzip
import json
import multiprocessing
import os
import tempfile
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("engine", choices=["vllm", "sglang"])
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--journal", type=Path, required=True)
parser.add_argument("--ranks", type=int, default=2)
parser.add_argument("--data-parallel", action="store_true")
parser.add_argument("--torch", action="store_true")
parser.add_argument("--profiler-config", type=json.loads, default={})
parser.add_argument("--fault", action="append", default=[])
options = parser.parse_args()
FAULTS = dict(fault.rsplit(":", 1) for fault in options.fault)
LATE_SECONDS, SLOW_SECONDS = 0.4, 7
if options.torch:
    import torch


class TorchProfiler:
    def __init__(self):
        self._profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
        self._profile.start()

    def work(self, label):
        with torch.profiler.record_function(label):
            torch.ones(8, 8) @ torch.ones(8, 8)

    def stop(self):
        self._profile.stop()
        with tempfile.TemporaryDirectory() as folder:
            self._profile.export_chrome_trace(f"{folder}/trace.json.gz")
            return Path(folder, "trace.json.gz").read_bytes()


class PlainProfiler:
    def __init__(self):
        self._events = []

    def work(self, label):
        where = {"pid": os.getpid(), "tid": os.getpid(), "ts": time.time_ns() // 1000, "dur": 1}
        self._events.append({"ph": "X", "cat": "user_annotation", "name": label, **where})

    def stop(self):
        return gzip.compress(json.dumps({"schemaVersion": 1, "traceEvents": self._events}).encode())


class NsysProfiler:
    """With no GPU there is no cudaProfilerStart, so an NVTX range takes its place."""

    def __init__(self):
        import gputrail

        self._nvtx = gputrail.NvtxProfiler()
        self._nvtx.push_range("profiled")

    def work(self, label):
        self._nvtx.push_range(label), self._nvtx.pop_range()

    def stop(self):
        self._nvtx.pop_range()


def write(path, content, pause=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    time.sleep(pause)
    with path.open("wb", buffering=0) as file:
        file.write(content[: len(content) // 2])
        time.sleep(pause)
        file.write(content[len(content) // 2 :])


def path_of(rank, first, body):
    if options.engine == "sglang":
        name = "-".join(filter(None, [body.get("profile_prefix"), body["profile_id"]]))
        return Path(body["output_dir"], f"{name}-TP-{rank}.trace.json.gz")
    # As in vLLM, the name of the first start stays.
    dp, tp = (rank, 0) if options.data_parallel else (0, rank)
    name = f"{first.get('profile_prefix')}_dp{dp}_pp0_tp{tp}_dcp0_ep{rank}_rank{tp}"
    folder = options.profiler_config["torch_profiler_dir"]
    return Path(folder, f"{name}.{time.time_ns()}.pt.trace.json.gz")


def worker(rank, pipe):
    os.setsid()
    profiler, bodies, contents, held = None, [], [], None
    while True:
        pipe.send(os.getpid())
        path, body = pipe.recv()
        if path == "/start_profile":
            bodies.append(body)
            asks_cuda = body.get("activities") == ["CUDA_PROFILER"]
            for_nsys = asks_cuda or options.profiler_config.get("profiler") == "cuda"
            kind = NsysProfiler if for_nsys else TorchProfiler if options.torch else PlainProfiler
            profiler = kind()
        elif path == "/generate" and profiler:
            profiler.work(body["label"])
        elif path == "/stop_profile":
            content, profiler = profiler.stop(), None
            if content is None:
                continue
            contents.append(content)
            file, fault = path_of(rank, bodies[0], bodies[-1]), FAULTS.get(f"{rank}:{len(bodies)}")
            if held:
                held = write(*held)
            if options.engine == "vllm":
                front = f"host_{os.getppid()}.async_llm.{time.time_ns()}.pt.trace.json.gz"
                write(file.with_name(front), content)
            if fault == "late":
                threading.Thread(target=write, args=(file, content, LATE_SECONDS)).start()
            elif fault == "next_window":
                held = file, content
            elif fault != "missing":
                spoilt = {"half": content[: len(content) // 2], "stale": contents[0]}
                write(file, (spoilt | {"junk": b"out of memory"}).get(fault, content))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200 if self.path == "/health" else 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        server.calls[self.path] += 1
        note(path=self.path, body=body)
        fault = FAULTS.get(f"{self.path}:{server.calls[self.path]}", "")
        key, given = os.environ.get("STAND_IN_KEY"), self.headers["Authorization"]
        if key and given != f"Bearer {key}":
            return self.answer(401)
        if fault.isdecimal():
            return self.answer(int(fault), f"refused, with {given}")
        if self.path != "/generate":
            if options.engine == "vllm" and not options.profiler_config:
                return self.answer(404)
            if server.is_profiling == (self.path == "/start_profile"):
                return self.answer(409)
            server.is_profiling = not server.is_profiling
        time.sleep(SLOW_SECONDS * (fault == "slow"))
        for pipe in pipes:
            pipe.send((self.path, body))
        for pipe in pipes:
            pipe.recv()
        if fault == "exit":
            os._exit(7)
        return self.answer(500 if fault == "error" else 200)

    def answer(self, status, text=""):
        self.send_response(status)
        self.send_header("Location", f"http://127.0.0.1:{options.port}/redirected")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        if self.path == "/redirected":
            note(path=self.path)


def note(**what):
    with options.journal.open("a") as journal:
        print(json.dumps(what), file=journal)


if __name__ == "__main__":
    # Importing torch is slow, and nsys follows a child only across exec.
    context = multiprocessing.get_context("fork" if options.torch else "spawn")
    pipes = []
    for rank in range(options.ranks):
        ours, theirs = context.Pipe()
        context.Process(target=worker, args=(rank, theirs), daemon=True).start()
        pipes.append(ours)
    note(pids=[os.getpid(), *(pipe.recv() for pipe in pipes)])
    server = HTTPServer(("127.0.0.1", options.port), Handler)
    server.calls, server.is_profiling = Counter(), False
    server.serve_forever()
