"""The inputs that fuzzing starts from: what real processes leave behind when they are killed."""

import os
import struct
import textwrap

from hypothesis import HealthCheck, given, settings

from tests.support import nvidia, otlp_strategies
from tests.support.tracing import TRACED
from tests.support.workspace import Workspace

# As in ring_input.h and native/recorder/ring/layout.h.
DIVIDER = b"\n--part--\n"
PROCESS = b"0123456789abcdef" * 2
HEADER = struct.Struct("<8sII32sIII")  # up to the checkpoint's size and offset, and ready_blocks
HEADER_USED, PAGE, NAMES, BLOCK = 320, 4096, 2 << 20, 8192

# A flush makes a checkpoint, so each job has state in that, and records after it. None returns.
JOBS = {
    "ranges": """
        gputrail.set_thread_name("trainer é"), gputrail.step(), gputrail.push_range("epoch")
        with gputrail.range("step", color="red", tags=["a", 1.5, True]) as step:
            gputrail.register_allocation(1, 64, "weights", 0)
            gputrail.flush()
            step.set(loss=0.5), gputrail.mark("tick"), gputrail.message("text")
            with gputrail.range("leaf"): pass
            gputrail.unregister_allocation(1), gputrail.register_allocation(2, 3)
        try:
            with gputrail.range("fails", flops=2e9): raise KeyError
        except KeyError:
            gputrail.step(), gputrail.push_range("open"), die()
    """,
    "threads": """
        import threading
        turn = threading.Barrier(4)
        def work(number):
            with gputrail.range(f"thread {number}"):
                gputrail.register_allocation(number, 8), turn.wait(), turn.wait()
                gputrail.unregister_allocation((number + 1) % 3)
                if number: turn.wait(), turn.wait()
            gputrail.push_range("outlives its thread"), turn.wait()
        for number in range(3): threading.Thread(target=work, args=[number]).start()
        turn.wait(), gputrail.flush(), turn.wait(), turn.wait(), time.sleep(0.01), die()
    """,
    "tasks": """
        import asyncio
        async def main():
            with gputrail.range("task", n=1) as task:
                generator = gputrail.range("generator")(lambda: (yield (yield)))()
                next(generator), gputrail.flush(), task.set(n=2), next(generator)
                with gputrail.range("late"): die()
        with gputrail.range("loop"): asyncio.run(main())
    """,
    "folds": """
        for step in range(40):
            gputrail.step()
            with gputrail.range("outer", flops=3), gputrail.range("inner", device=1): pass
            if step == 10: gputrail.flush()
        # A flush would send the summaries, but a batch that fills leaves them in its checkpoint.
        published = len(os.listdir(folder))
        while len(os.listdir(folder)) == published:
            gputrail.message("x" * 4000), time.sleep(0.001)
        with gputrail.range("outer"): die()
    """,
    "captures": """
        gputrail.step(), gputrail.start_capture(), gputrail.flush()
        with gputrail.range("captured"): pass
        gputrail.end_capture(), gputrail.trigger_capture(), gputrail.step()
        with gputrail.range("triggered"): die()
    """,
    "spans": textwrap.indent(TRACED, " " * 8)
    + """
        from gputrail.producers.frameworks.jit.compiles import Compile, Stage
        with span("request"), gputrail.range("handler"):
            gputrail.flush()
            with span("query", attributes={"rows": 3}) as query: query.add_event("row")
            compile = Compile("numba", "f")
            Stage("numba", "parse", None).end(), compile.end(), die()
    """,
    "gpu": """
        import threading
        from tests.support.cuda import gpu
        gpu.initialise()
        def backward():
            gpu.name_thread("pt_autograd_0"), gpu.launch("void at::sum<float>(float*)")
        stream = gpu.Stream()
        with gputrail.range("step"):
            gputrail.flush()
            with gputrail.range("timed", stream=stream): gpu.launch(grid=(1, 2, 3)), stream.run(9)
            gpu.report(gpu.call("cudaMemcpyAsync_v3020", None), kind=gpu.COPY, bytes=8)
            gpu.call(result=9)
            thread = threading.Thread(target=backward)
            thread.start(), thread.join(), time.sleep(0.3), die()
    """,
}

OPENING = """
import glob
die = lambda: os.kill(os.getpid(), signal.SIGKILL)
gputrail.start("seed")
(folder,) = glob.glob(os.environ["GPUTRAIL_SPOOL"] + "/*/")
"""


def used_parts(rings):
    """A ring file as the recovery target takes it."""
    magic, version, max_blocks, _, size, offset, _ = HEADER.unpack_from(rings)
    start = PAGE + NAMES + PAGE
    end = start + max_blocks * BLOCK
    blocks = [
        rings[at : at + 32 + 16 * used]
        for at in range(start, end, BLOCK)
        if (used := struct.unpack_from("<I", rings, at)[0])
    ]
    header = HEADER.pack(magic, version, max_blocks, PROCESS, 0, 0, len(blocks))
    header += rings[HEADER.size : HEADER_USED]
    names = rings[PAGE : PAGE + NAMES].rstrip(b"\0")
    return DIVIDER.join([header, names, rings[end + offset :][:size], *blocks])


def record(folder):
    """Each target's seeds by name, from processes that run in `folder`."""
    seeds = {"decoder": {}, "recovery": {}}
    for name, job in JOBS.items():
        (folder / name).mkdir()
        workspace = Workspace(folder / name)
        variables = {
            "GPUTRAIL_SPOOL": os.fspath(workspace.spool),
            "GPUTRAIL_RING_DIR": "spool",
            "GPUTRAIL_RING_BYTES": "1MB",
            "GPUTRAIL_EVENT_BUDGET": "2" if name == "folds" else "0",
        } | (nvidia.on_stand_ins() if name == "gpu" else {})
        workspace.python(OPENING + textwrap.dedent(job), expect=-9, **variables)
        (rings,) = workspace.spool.glob("*/rings")
        # The messages that filled a batch are bulk, and would take most of the mutations.
        parts = used_parts(rings.read_bytes()).split(DIVIDER)
        seeds["recovery"][name] = DIVIDER.join(part for part in parts if b"x" * 4000 not in part)
        workspace.clean_up()  # which recovers it
        for batch in workspace.batches():
            if b"x" * 4000 not in (message := batch.read_bytes()):
                seeds["decoder"][f"{name}-{batch.stem}"] = message
    return seeds


def foreign_messages():
    """What other senders may send, written by the official library."""
    messages = {}

    @settings(max_examples=60, database=None, deadline=None, suppress_health_check=HealthCheck)
    @given(otlp_strategies.requests)
    def keep(request):
        messages[f"foreign-{len(messages)}"] = request.SerializeToString()

    keep()
    return messages
