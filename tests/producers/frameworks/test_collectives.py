"""Collectives on real gloo jobs."""

import json
import textwrap

import pytest

from tests.support.torch_env import also_on_newest, on_newest

pytestmark = pytest.mark.heavy

CLOCKS_DIFFER_NS = 1_000_000  # at most, between two processes of a host

_IMPORTS = """
import os, signal, time
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from ranks import flight_record, join, on_ranks, wait_for_file
from pathlib import Path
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
                    wait_for_file("waiting")
                elif step == 4:
                    at_end = torch.autograd.Variable._execution_engine.queue_callback
                    model.module[0].weight.register_hook(lambda _: at_end(Path("waiting").touch))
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
    from_ns, to_ns = workspace.one(
        """select start_ns, start_ns + duration_ns from spans
           where rank = 0 and step = 4 and path = 'backward/rank_wait'"""
    )
    late_calls = rows(workspace, "called_ns", "rank = 1 and step = 4")
    assert from_ns - CLOCKS_DIFFER_NS < late_calls[0][0]
    assert to_ns + CLOCKS_DIFFER_NS > late_calls[-1][0]
    assert workspace.one("select count(*) from spans where unfinished") == 0


# Trains in each of these ways, and prints the weights' sums and the Flight Recorder's record.
_WAYS_TO_TRAIN = """
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
import contextlib

def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))

def fit(model, rank, steps=3, around=contextlib.nullcontext):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for step in range(steps):
        with around():
            loss = model(torch.full((2, 8), rank + step / 3)).square().sum()
            loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses

def no_sync(rank):
    model = DDP(network())
    return fit(model, rank, around=model.no_sync) + fit(model, rank)

def comm_hook(rank):
    model = DDP(network())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return fit(model, rank)

def static_graph(rank):
    return fit(DDP(network(), static_graph=True), rank)

def unused_parameters(rank):
    return fit(DDP(network(), find_unused_parameters=True), rank)

def uneven_inputs(rank):
    model = DDP(network())
    with Join([model]):
        return fit(model, rank, steps=2 + rank)

def fsdp(rank):
    return fit(FullyShardedDataParallel(network(), device_id=torch.device("cpu")), rank)

def fsdp2(rank):
    return fit(fully_shard(network(), mesh=init_device_mesh("cpu", (2,))), rank)

def split():
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    return parallelize_module(network(), init_device_mesh("cpu", (2,)), plan)

def tensor_parallel(rank):
    return fit(split(), 0)

def compiled(rank):
    def reduce(x):
        dist.all_reduce(x := x * 2)
        return x + 1
    graphs = Graphs()
    return torch.compile(reduce, backend=graphs, fullgraph=True)(torch.ones(2)).tolist(), graphs

def objects(rank):
    dist.all_gather_object(gathered := [None, None], {"rank": "r" * rank})
    return gathered

def batched_transfers(rank):
    got = torch.zeros(2)
    both = [dist.P2POp(dist.isend, torch.ones(2), 1 - rank), dist.P2POp(dist.irecv, got, 1 - rank)]
    for work in dist.batch_isend_irecv(both):
        work.wait()
    return got.tolist()

def coalesced(rank):
    with dist._coalescing_manager():
        for out in (outputs := [torch.zeros(1), torch.zeros(1)]):
            dist.reduce_scatter_tensor(out, torch.ones(2))
    return [out.item() for out in outputs]

def work(rank):
    results = {}
    for way in (
        no_sync, comm_hook, static_graph, unused_parameters, uneven_inputs, fsdp, fsdp2,
        tensor_parallel, compiled, objects, batched_transfers, coalesced,
    ):
        with gputrail.range(way.__name__):
            results[way.__name__] = way(rank)
    dist.barrier()
    return results, flight_record()
on_ranks(2, work)
"""


@also_on_newest
def test_every_way_to_train_is_recorded_whole_and_gives_the_same_results(torch, workspace):
    results, records = zip(*run(torch, _WAYS_TO_TRAIN), strict=True)
    for rank, record in enumerate(records):
        ours = rows(workspace, "process_group, sequence", f"rank = {rank} and sequence is not null")
        # An older gloo makes the coalesced call out of two, and the call has the second's number.
        assert ours[:-1] in (
            [tuple(entry) for entry in record],
            [tuple(entry) for entry in record[:-3] + record[-2:]],
        )
    assert set(rows(workspace, "unmatched")) == {(None,), ("point to point",)}
    assert not rows(workspace, "name", "unfinished or failed")
    operations = dict(
        workspace.sql(
            """select split_part(path, '/', 1), list(distinct operation order by operation)
               from collectives group by 1"""
        )
    )
    assert operations["fsdp"] == operations["fsdp2"] == ["all_gather", "reduce_scatter"]
    assert "all_reduce" in operations["tensor_parallel"]
    assert operations["compiled"] == ["all_reduce"]
    waited_in = {path.split("/")[0] for path in workspace.paths() if path.endswith("/rank_wait")}
    assert waited_in == set(results[0])

    recorded = len(rows(workspace, "name"))
    plain_results, _ = zip(*run(torch, _WAYS_TO_TRAIN, GPUTRAIL_DISABLE="collectives"), strict=True)
    assert results == plain_results
    assert len(rows(workspace, "name")) == recorded


def test_a_rank_that_is_killed_in_a_collective_leaves_it_unfinished_and_its_peer_fails(
    torch, workspace
):
    run(
        torch,
        """
        def work(rank):
            dist.all_reduce(torch.ones(1))
            pair = dist.new_group([0, 1])
            Path(f"ready{rank}").touch()
            wait_for_file(f"ready{1 - rank}")
            if rank == 1:
                waiting = dist.all_reduce(torch.ones(5), async_op=True)
                gputrail.flush()
                os.kill(os.getpid(), signal.SIGKILL)
            try:
                dist.all_reduce(torch.ones(2), group=pair)
            except RuntimeError:
                gputrail.stop()
                os._exit(3)
        on_ranks(2, work, exit_codes=[3, -signal.SIGKILL])
        """,
    )
    assert rows(workspace, "rank, process_group, sequence, bytes, unfinished, failed") == [
        (0, "0", 1, 4, False, False),
        (0, "1", 1, 8, False, True),
        (1, "0", 1, 4, False, False),
        (1, "0", 2, 20, True, False),
    ]


def test_a_group_that_is_made_again_is_another_group(torch, workspace):
    run(
        torch,
        """
        def work(rank):
            dist.all_reduce(torch.ones(1))
            dist.destroy_process_group()
            join(rank, 2, "second store")
            dist.broadcast(torch.ones(1), 0)
        on_ranks(2, work)
        """,
        SLURM_PROCID="7",
    )
    assert workspace.sql(
        """select any_value(operation), any_value(sequence), list(rank order by rank)
           from collectives group by collective order by min(called_ns)"""
    ) == [("all_reduce", 1, [0, 1]), ("broadcast", 1, [0, 1]), ("barrier", 2, [0, 1])]


def test_an_asynchronous_call_is_no_wait_and_ends_when_the_program_learns_of_it(torch, workspace):
    run(
        torch,
        """
        def work(rank):
            with gputrail.range("polling"):
                polled = dist.all_reduce(torch.ones(1), async_op=True)
                while not polled.is_completed():
                    time.sleep(0.001)
            with gputrail.range("issuing"):
                awaited = dist.all_reduce(torch.ones(1), async_op=True)
            with gputrail.range("waiting"):
                awaited.wait()
            assert type(awaited) is dist.Work
        on_ranks(2, work)
        """,
    )
    assert {path for path in workspace.paths() if "/rank_wait" in path} == {"waiting/rank_wait"}
    assert workspace.sql(
        """select distinct c.path, r.name from collectives c join spans r using (process)
           where r.name in ('polling', 'issuing', 'waiting') and operation = 'all_reduce'
             and c.start_ns + c.duration_ns between r.start_ns and r.start_ns + r.duration_ns
           order by all"""
    ) == [("issuing/gloo:all_reduce", "waiting"), ("polling/gloo:all_reduce", "polling")]


def test_a_wait_that_times_out_or_a_backward_pass_that_raises_ends_only_the_wait(torch, workspace):
    run(
        torch,
        """
        import datetime

        def work(rank):
            if rank == 1:
                wait_for_file("timed out")
            late = dist.all_reduce(torch.ones(1), async_op=True)
            if rank == 0:
                try:
                    late.wait(datetime.timedelta(milliseconds=1))
                except RuntimeError:
                    Path("timed out").touch()
            late.wait()

            def issue_and_fail(_):
                held.append(dist.all_reduce(torch.ones(1), async_op=True))
                torch.autograd.Variable._execution_engine.queue_callback(lambda: 1 / 0)
            held, weight = [], torch.ones(1, requires_grad=True)
            weight.register_hook(issue_and_fail)
            try:
                weight.sum().backward()
            except ZeroDivisionError:
                pass
            with gputrail.range("afterwards"):
                held[0].wait()
        on_ranks(2, work)
        """,
    )
    assert not rows(workspace, "name", "unfinished or failed")
    assert {"backward/rank_wait", "afterwards/rank_wait"} <= set(workspace.paths())


def test_following_a_group_makes_pytorch_raise_no_error(torch, workspace):
    """With TORCH_SHOW_CPP_STACKTRACES, even one that is caught prints, and can take minutes."""
    run(
        torch,
        """
        import sys

        def trace(frame, event, error):
            if event == "exception" and "/frameworks/torch_" in frame.f_code.co_filename:
                errors.append(repr(error[1]))
            return trace
        errors = []
        sys.settrace(trace)
        join(0, 1)
        dist.all_reduce(torch.ones(1), group=dist.new_group([0], backend="cpu:gloo"))
        sys.settrace(None)
        assert not errors, errors
        """,
    )
    assert rows(workspace, "process_group") == [("1",)]


def test_groups_that_a_rank_is_not_in_cost_it_nothing(torch):
    calls = run(
        torch,
        """
        from torch.testing._internal.distributed.fake_pg import FakeStore
        from gputrail.schemas import native

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
        calls, native.set_process_groups = [], lambda groups, *_: calls.append(len(groups))
        for rank in range(8):
            dist.new_group([rank])
        print(calls)
        """,
    )
    assert calls == [2]


def test_an_older_flight_recorder_is_not_read_while_nccl_frees_its_events(torch, workspace):
    source = """
        torch.__version__ = "2.11.0"
        join(0, 1)
        dist.barrier()
        """
    run(torch, source, TORCH_NCCL_CUDA_EVENT_CACHE="0")
    why_off = workspace.one("select sources_off->>'flight_recorder' from processes")
    assert "TORCH_NCCL_CUDA_EVENT_CACHE" in why_off


def test_a_release_that_is_newer_than_any_known_is_left_alone(torch, workspace):
    run(
        torch,
        """
        torch.__version__ = "2.99.0"
        join(0, 1)
        with gputrail.range("work"):
            dist.all_reduce(torch.ones(1))
        """,
    )
    assert not rows(workspace, "name")
    assert "only in PyTorch 2.4 to" in workspace.one(
        "select sources_off->>'collectives' from processes"
    )


def test_a_group_that_was_used_before_recording_began_has_no_numbers(torch, workspace):
    first = "import ranks; ranks.join(0, 1); ranks.dist.barrier()"
    torch.run("import ranks; ranks.dist.barrier()", first=first)
    assert rows(workspace, "operation, sequence") == [("barrier", None)]


def test_a_group_that_cannot_be_followed_turns_the_source_off_and_says_why(torch, workspace):
    run(
        torch,
        """
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        join(0, 1)
        with gputrail.range("work"):
            dist.all_reduce(torch.ones(1))
        """,
    )
    why_off = workspace.one("select sources_off->>'collectives' from processes")
    assert "TORCH_DISTRIBUTED_DEBUG" in why_off


@on_newest
def test_all_the_methods_of_the_real_nccl_backend_are_found(torch):
    """No NCCL group can be made without a GPU, so this is a blank object of its class."""
    followed = run(
        torch,
        """
        import ctypes
        from gputrail.schemas import native

        library = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cuda.so")
        names = "_ZTVN4c10d5nccl216ProcessGroupNCCLE", "_ZTVN4c10d16ProcessGroupNCCLE"
        table = next(getattr(library, name) for name in names if hasattr(library, name))
        blank = (ctypes.c_void_p * 4096)(ctypes.cast(table, ctypes.c_void_p).value + 16)
        methods = blank[0]
        why_not = native.track_group("0", [0, 1], {ctypes.addressof(blank): True})
        assert why_not is None, why_not
        ours, theirs = ((ctypes.c_void_p * 256).from_address(at) for at in (blank[0], methods))
        gather = "13gather_singleERN2at6TensorES4_RKNS_13GatherOptionsE"
        gather = getattr(library, f"_ZN4c10d5nccl216ProcessGroupNCCL{gather}")
        slot = list(theirs).index(ctypes.cast(gather, ctypes.c_void_p).value)
        print(int(ours[slot] != theirs[slot]))  # gloo lacks this one
        """,
    )
    assert followed
