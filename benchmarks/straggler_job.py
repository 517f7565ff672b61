"""Runs of a DDP job on gloo that has no ranges or steps of its own, in forks of one Python.

The argument is a JSON object: for each run's name, the phase in which its last rank is slower.
"""

import json
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gputrail

RANKS, STEPS, BATCH, WIDTH = 2, 160, 1024, 256
SLOWER = 0.1


def train(steps, delays, wrap=lambda model: model):
    def work(phase):
        until = time.thread_time() + delays.get(phase, 0)
        while time.thread_time() < until:
            pass

    class Batches(torch.utils.data.Dataset):
        def __len__(self):
            return steps

        def __getitem__(self, _):
            work("data")
            return torch.ones(BATCH, WIDTH)

    class Model(torch.nn.Sequential):
        def forward(self, batch):
            work("forward")
            result = super().forward(batch)
            result.register_hook(lambda _: work("backward"))
            return result

    model = wrap(Model(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4))))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    for batch in torch.utils.data.DataLoader(Batches(), batch_size=None):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def be_rank(run, rank, delays, rendezvous):
    os.environ.update(GPUTRAIL_RUN_ID=run, RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    gputrail.start()
    gputrail.instrument_torch()  # as `gputrail run` does
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=RANKS)
    train(STEPS, delays, DistributedDataParallel)
    dist.destroy_process_group()
    gputrail.stop()


def main():
    torch.set_num_threads(1)
    # Autograd cannot be used in a fork of a process that has used it, so a fork times the step.
    context = torch.multiprocessing.get_context("fork")
    with context.Pool(1) as pool:
        step_seconds = pool.apply(time_a_step)
    for run, phase in json.loads(sys.argv[1]).items():
        with tempfile.TemporaryDirectory() as folder:
            ranks = []
            for rank in range(RANKS):
                delays = {phase: SLOWER * step_seconds} if rank == RANKS - 1 else {}
                arguments = run, rank, delays, f"{folder}/rendezvous"
                ranks.append(context.Process(target=be_rank, args=arguments))
                ranks[-1].start()
            for process in ranks:
                process.join()
                assert process.exitcode == 0


def time_a_step():
    train(10, {})
    began = time.process_time()
    train(50, {})
    return (time.process_time() - began) / 50


if __name__ == "__main__":
    import torch._dynamo  # an optimiser would import it in each fork, which takes seconds

    main()
