"""Runs in PyTorch's environment: two gloo ranks that take turns on two process groups.

Only one group is followed, and all else is the same: the processes, the model, its buckets and the
recorder. Rank 0 prints, as JSON, the seconds of each turn on the plain group and on that one.
"""

import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import gputrail

RANKS, WARM_UP, CALLS_IN_TURN = 2, 5, 20


def _in_turns(work: Callable[[Any], None], groups: list[Any], turns: int) -> list[list[float]]:
    seconds = []
    for turn in range(WARM_UP + turns):
        pair = [0.0, 0.0]
        for side in (turn % 2, 1 - turn % 2):  # neither always goes first
            began = time.perf_counter()
            work(groups[side])
            pair[side] = time.perf_counter() - began
        seconds.append(pair)
    return seconds[WARM_UP:]


def _step(model: Any, optimiser: torch.optim.Optimizer, batch: torch.Tensor, group: Any) -> None:
    model.reducer._update_process_group(group)
    optimiser.zero_grad()
    model(batch).square().mean().backward()
    optimiser.step()


def _small_calls(group: Any) -> None:
    number = torch.zeros(1)
    for _ in range(CALLS_IN_TURN):
        dist.all_reduce(number, group=group)


def _be_rank(rank: int, store: str, turns: int) -> None:
    gputrail._start_under_run()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    followed = dist.new_group()
    groups = [dist.distributed_c10d._new_group_with_tag.__wrapped__(), followed]

    layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, 4), bucket_cap_mb=0.2)
    step = partial(_step, model, torch.optim.AdamW(model.parameters()), torch.randn(8, 32, 64))
    found = {
        "steps": _in_turns(step, groups, turns),
        "calls": [
            [seconds / CALLS_IN_TURN for seconds in pair]
            for pair in _in_turns(_small_calls, groups, turns)
        ],
        "followed": followed.group_name,
    }
    dist.barrier()
    gputrail.stop()
    if rank == 0:
        print(json.dumps(found), flush=True)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    forks = multiprocessing.get_context("fork")
    ranks = [
        forks.Process(target=_be_rank, args=(rank, sys.argv[1], int(sys.argv[2])))
        for rank in range(RANKS)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
