"""A DDP job on gloo that knows nothing of gputrail. One of its ranks has the fault in FAULT.

With SUBGROUPS, the last three ranks and the first two also reduce among themselves. With PIPELINE,
each sends to the next. The file `fault` in FOLDER is made when the fault begins.
"""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

FAULTY_STEP, STEPS = 15, 30


class SlowToSave:
    def __reduce__(self):
        time.sleep(float(os.environ["SAVE_SECONDS"]))
        return int, ()


def go_wrong(fault):
    if fault == "sleep":
        time.sleep(3600)  # the sleep
    elif fault == "gil":
        ctypes.PyDLL(None).sleep(3600)
    elif fault in ("SIGSTOP", "SIGKILL"):
        os.kill(os.getpid(), signal.Signals[fault])
    elif fault == "exception":
        raise ValueError
    elif fault == "restart" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sys.exit(1)


def pass_along(rank, size):
    if rank > 0:
        dist.recv(torch.ones(2), rank - 1)
    if rank < size - 1:
        dist.send(torch.ones(2), rank + 1)


def main():
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    folder, attempt = Path(os.environ["FOLDER"]), os.getenv("TORCHELASTIC_RESTART_COUNT", "0")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/group{attempt}", rank=rank, world_size=size)
    groups = [dist.group.WORLD]
    if os.getenv("SUBGROUPS"):
        members = [list(range(size - 3, size)), [0, 1]]
        made = [(ranks, dist.new_group(ranks)) for ranks in members]
        groups = [group for ranks, group in made if rank in ranks]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(STEPS):
        fault = None
        if (step, rank) == (FAULTY_STEP, int(os.environ["FAULTY_RANK"])):
            fault = os.environ["FAULT"]
            (folder / "fault").touch()
        time.sleep(0.02)
        go_wrong(fault)
        if os.getenv("PIPELINE"):
            pass_along(rank, size)
        model(torch.ones(2, 8)).sum().backward()
        for group in groups[fault == "skip" :]:
            dist.all_reduce(torch.ones(600 if fault == "size" else 6), group=group)
            fault = None
        optimizer.step()
        if os.getenv("SAVE_SECONDS") and step in (FAULTY_STEP + 2, STEPS - 1):
            if rank == 0:
                torch.save([model.state_dict(), SlowToSave()], folder / "checkpoint")
            dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
