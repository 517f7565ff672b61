"""DDP on two ranks that share the card. Rank 1 is late in every step, and then hangs a while."""

import json
import os
import subprocess
import sys
import time

import torch
from torch import distributed, nn

from tests.harness.gpu_check.jobs.answers import folder
from tests.harness.gpu_check.sizes import size

RANKS, STEPS, LATE_SECONDS, HUNG_SECONDS = 2, size(40, small=12), 0.05, 9


def _collectives_of_every_kind():
    one, all_ranks = torch.ones(1024, device="cuda"), torch.ones(RANKS * 1024, device="cuda")
    group = distributed.new_group(list(range(RANKS)))
    distributed.broadcast(one, 0, group=group)
    distributed.all_gather_into_tensor(all_ranks, one, group=group)
    distributed.all_to_all_single(all_ranks, all_ranks.clone())
    rank = distributed.get_rank()
    transfer = distributed.recv if rank else distributed.send
    transfer(one, 1 - rank)
    exchange = [
        distributed.P2POp(distributed.isend, one, 1 - rank),
        distributed.P2POp(distributed.irecv, one.clone(), 1 - rank),
    ]
    for work in distributed.batch_isend_irecv(exchange):
        work.wait()
    distributed.all_reduce(one, async_op=True).wait()
    distributed.barrier()


def _flight_record(backend):
    """The group and the sequence number of each collective, by PyTorch's own count."""
    dump = "_dump_nccl_trace_json" if backend == "nccl" else "_dump_fr_trace_json"
    entries = json.loads(getattr(torch._C._distributed_c10d, dump)())["entries"]
    return [
        [entry["process_group"][0], entry["collective_seq_id"]]
        for entry in entries
        if not entry["is_p2p"] and not entry["profiling_name"].endswith(":coalesced")  # the batch
    ]


def train(rank):
    rank = int(rank)
    # NCCL refuses two ranks on one card, unless it takes them to be on two hosts.
    os.environ["NCCL_HOSTID"] = f"host{rank}"
    store = distributed.FileStore(str(folder() / "rendezvous"), RANKS)
    device = torch.device("cuda", 0)
    distributed.init_process_group(
        "nccl", store=store, rank=rank, world_size=RANKS, device_id=device
    )
    _collectives_of_every_kind()
    layers = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))).to("cuda")
    model, batch = nn.parallel.DistributedDataParallel(layers), torch.randn(8, 256, device="cuda")
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4)
    for step in range(STEPS):
        loss = model(batch).square().mean()
        if rank == 1:
            time.sleep(HUNG_SECONDS if step == STEPS - 3 else LATE_SECONDS)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        loss.item()
    backend = distributed.get_backend()
    flight_record = _flight_record(backend)
    distributed.destroy_process_group()
    return {
        "backend": backend,
        "flight_record": flight_record,
        "steps": STEPS,
        "late_seconds": (STEPS - 1) * LATE_SECONDS + HUNG_SECONDS,
    }


def both():
    """This process is rank 0, and is the one whose recording is judged."""
    command = [sys.executable, "-m", __package__, "nccl_ranks.train", "1"]
    other = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    answer = train(0)
    if code := other.wait():
        sys.exit(f"rank 1 ended with {code}")
    return answer
