"""Runs a function as each rank of a gloo job, in forks of this process."""

import datetime
import json
import os
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

import gputrail


def join(rank, size, store=None):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = store or f"store{os.getppid()}"
    dist.init_process_group(
        "gloo",
        init_method=f"file://{os.path.abspath(store)}",
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=120),
    )


def wait_for_file(name):
    deadline = time.monotonic() + 120
    while not os.path.exists(name):
        assert time.monotonic() < deadline
        time.sleep(0.005)


def flight_record():
    """The group and number of each collective that PyTorch's Flight Recorder has."""
    entries = json.loads(torch._C._distributed_c10d._dump_fr_trace_json())["entries"]
    return [(e["process_group"][0], e["collective_seq_id"]) for e in entries if not e["is_p2p"]]


def _be_rank(work, rank, size):
    try:
        join(rank, size)
        result = work(rank)
        dist.barrier()
        dist.destroy_process_group()
        Path(f"rank{rank}.json").write_text(json.dumps(result))
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        gputrail.stop()
    return 0


def on_ranks(size, work, exit_codes=None):
    """Print a JSON list of what `work(rank)` returns on each rank. Each ends with a barrier."""
    children = []
    for rank in range(size):
        children.append(os.fork())
        if children[-1] == 0:
            os._exit(_be_rank(work, rank, size))
    codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    assert codes == (exit_codes or [0] * size), codes
    if exit_codes is None:
        print(json.dumps([json.loads(Path(f"rank{r}.json").read_text()) for r in range(size)]))
