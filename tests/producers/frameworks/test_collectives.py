"""Collectives on real gloo jobs. NCCL's side is in tests/harness/gpu_check."""

import json
import textwrap

import pytest

from tests.support.torch_env import also_on_newest

pytestmark = pytest.mark.heavy

_IMPORTS = """
import os, signal, time
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from ranks import flight_record, join, on_ranks
"""


def run(torch, source, **variables):
    done = torch.run(_IMPORTS + textwrap.dedent(source), TORCH_FR_BUFFER_SIZE="2000", **variables)
    return json.loads(done.stdout or "null")


def rows(workspace, columns, where="true"):
    found = workspace.sql(
        f"select {columns} from collectives where {where} order by rank, called_ns"
    )
    return [tuple(row) for row in found]


def assert_agrees_with_flight_recorder(workspace, records):
    """Each rank's last collective is the barrier after its record was taken."""
    for rank, record in enumerate(records):
        ours = rows(workspace, "process_group, sequence", f"rank = {rank} and sequence is not null")
        assert ours[:-1] == [tuple(entry) for entry in record]


@also_on_newest
def test_each_operation_has_its_group_number_and_bytes(torch, workspace):
    records = run(
        torch,
        """
        def work(rank):
            pair = dist.new_group([0, 2])
            ones = torch.ones
            dist.all_reduce(ones(10))
            if rank != 1:
                dist.all_reduce(ones(3, dtype=torch.int64), group=pair)
                (dist.send if rank == 0 else dist.recv)(ones(2), 2 - rank)
            dist.broadcast(ones(5, dtype=torch.float16), 0)
            dist.monitored_barrier()
            dist.reduce(ones(6), 1)
            dist.all_gather([ones(2) for _ in range(3)], ones(2))
            dist.all_gather_into_tensor(ones(9), ones(3))
            dist.gather(ones(1), [ones(1) for _ in range(3)] if rank == 0 else None)
            dist.scatter(ones(2), [ones(2) for _ in range(3)] if rank == 0 else None)
            dist.reduce_scatter_tensor(ones(4), ones(12))
            dist.all_to_all_single(ones(15), ones(15))
            dist.all_reduce(ones(7), async_op=True).wait()
            dist.all_reduce(ones(4).to_sparse())
            return flight_record()
        on_ranks(3, work)
        """,
    )
    assert_agrees_with_flight_recorder(workspace, records)
    everyone = [0, 1, 2]
    assert rows(workspace, "name, group_ranks, bytes, peer", "rank = 0") == [
        ("gloo:all_reduce", everyone, 40, None),
        ("gloo:all_reduce", [0, 2], 24, None),
        ("gloo:send", everyone, 8, 2),
        ("gloo:broadcast", everyone, 10, None),
        ("gloo:monitored_barrier", everyone, 0, None),
        ("gloo:reduce", everyone, 24, None),
        ("gloo:all_gather", everyone, 24, None),
        ("gloo:all_gather", everyone, 36, None),
        ("gloo:gather", everyone, 12, None),
        ("gloo:scatter", everyone, 24, None),
        ("gloo:reduce_scatter", everyone, 48, None),
        ("gloo:all_to_all", everyone, 60, None),
        ("gloo:all_reduce", everyone, 28, None),
        ("gloo:all_reduce", everyone, None, None),
        ("gloo:barrier", everyone, 0, None),
    ]
    assert set(rows(workspace, "operation, unmatched", "collective is null")) == {
        ("send", "point to point"),
        ("recv", "point to point"),
        ("monitored_barrier", "no sequence number"),
    }
    assert not rows(workspace, "name", "unfinished or failed")
    assert workspace.one("select ranks from runs") == 3
    assert workspace.one("select count(*) from processes where 'collectives' in sources") == 3


@also_on_newest
def test_ddp_has_its_buckets_and_its_wait_inside_backward(torch, workspace):
    """Rank 1 begins the last backward pass only once rank 0's has nothing left but to wait."""
    records = run(
        torch,
        """
        def work(rank):
            model = DDP(nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))), bucket_cap_mb=0.01)
            for step in range(1, 5):
                gputrail.step()
                loss = model(torch.ones(64)).sum()
                if step == 4 and rank == 1:
                    while not os.path.exists("waiting"):
                        time.sleep(0.01)
                    time.sleep(0.3)
                elif step == 4:
                    model.module[0].weight.register_hook(lambda _: open("waiting", "w").close())
                loss.backward()
            gputrail.step()
            return flight_record()
        on_ranks(2, work)
        """,
    )
    assert_agrees_with_flight_recorder(workspace, records)
    buckets = rows(workspace, "path, bytes", "rank = 0 and step = 4 and collective is not null")
    assert len(buckets) > 1
    assert {path for path, _ in buckets} == {"backward/gloo:all_reduce"}
    assert sum(size for _, size in buckets) == 3 * 65 * 64 * 4
    wait_ends_ns = workspace.one(
        """select start_ns + duration_ns from spans
           where rank = 0 and step = 4 and path = 'backward/rank_wait'"""
    )
    assert wait_ends_ns > rows(workspace, "called_ns", "rank = 1 and step = 4")[-1][0] - 10**6
    assert workspace.one("select count(*) from spans where unfinished") == 0
