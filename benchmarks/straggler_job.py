"""Runs of a DDP job on gloo that has no ranges or steps of its own, in forks of one Python.

The first argument is JSON: for each run's name, the phase in which its last rank is slower.
If the second is `paced`, each phase takes a set CPU time, whatever its core's speed is just then.
"""

import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gputrail

RANKS, STEPS, BATCH, WIDTH = 2, 160, 1024, 256
SLOWER = 0.1
# A paced phase takes this many times its usual time, which a core at its slowest can keep to.
PACE, JITTER = 1.6, 0.05


def train(steps, delays, paces, wrap=lambda model: model):
    """Returns each phase's median CPU time. It takes at least its pace, and then its delay."""
    chance, began, took = random.Random(), {}, defaultdict(list)

    def begin(phase):
        began[phase] = time.thread_time()

    def end(phase):
        took[phase].append(time.thread_time() - began[phase])
        paced = began[phase] + paces.get(phase, 0) * chance.lognormvariate(0, JITTER)
        until = max(paced, time.thread_time()) + delays.get(phase, 0)
        while time.thread_time() < until:
            pass

    class Batches(torch.utils.data.Dataset):
        def __len__(self):
            return steps

        def __getitem__(self, _):
            begin("data")
            batch = torch.ones(BATCH, WIDTH)
            end("data")
            return batch

    class Model(torch.nn.Sequential):
        def forward(self, batch):
            begin("forward")
            result = super().forward(batch)
            result.register_hook(lambda _: begin("backward"))
            end("forward")
            return result

    model = Model(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4)))
    model[0].weight.register_hook(lambda _: end("backward"))
    model = wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    for batch in torch.utils.data.DataLoader(Batches(), batch_size=None):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {phase: statistics.median(times) for phase, times in took.items()}


def be_rank(run, rank, delays, paces, rendezvous):
    os.environ.update(GPUTRAIL_RUN_ID=run, RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    gputrail.start()
    gputrail.instrument_torch()  # as `gputrail run` does
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=RANKS)
    train(STEPS, delays, paces, DistributedDataParallel)
    dist.destroy_process_group()
    gputrail.stop()


def main():
    torch.set_num_threads(1)
    # Autograd cannot be used in a fork of a process that has used it, so a fork times the step.
    context = torch.multiprocessing.get_context("fork")
    with context.Pool(1) as pool:
        paces = pool.apply(choose_paces) if sys.argv[2] == "paced" else {}
        step_seconds = pool.apply(time_a_step, [paces])
    for run, phase in json.loads(sys.argv[1]).items():
        with tempfile.TemporaryDirectory() as folder:
            ranks = []
            for rank in range(RANKS):
                delays = {phase: SLOWER * step_seconds} if rank == RANKS - 1 else {}
                arguments = run, rank, delays, paces, f"{folder}/rendezvous"
                ranks.append(context.Process(target=be_rank, args=arguments))
                ranks[-1].start()
            for process in ranks:
                process.join()
                assert process.exitcode == 0


def choose_paces():
    return {phase: PACE * seconds for phase, seconds in train(50, {}, {}).items()}


def time_a_step(paces):
    train(10, {}, paces)
    began = time.process_time()
    train(50, {}, paces)
    return (time.process_time() - began) / 50


if __name__ == "__main__":
    import torch._dynamo  # an optimiser would import it in each fork, which takes seconds

    main()
