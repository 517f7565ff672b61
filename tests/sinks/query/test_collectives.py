"""The view `collectives`, on made-up recordings and traces in which the true waits are known."""

import pytest

from tests.support import otlp
from tests.support.traces import BASE_NS, REAL, event, import_traces, launch, write

KERNEL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"


def call(name="gloo:all_reduce", at=0, ns=1000, **identity):
    span = otlp.span(name, ns, otlp.EPOCH_NS + at, kind="range", path=name)
    given = {"group": "0", "ranks": "0:1:1", "sequence": 1} | identity
    named = {f"collective.{key}": value for key, value in given.items() if value is not None}
    span.attributes.extend(otlp.key_values(named))
    return span


def send(workspace, service, *ranks, hosts="hh", run=True):
    for rank, (host, spans) in enumerate(zip(hosts, ranks, strict=False)):
        labels = {"service.name": service, "host.name": host, "gputrail.rank": rank}
        labels |= {"process.pid": 100 + rank} | ({"gputrail.run": service} if run else {})
        workspace.send(otlp.message(spans, labels))


def test_calls_are_matched_by_their_identity_and_by_nothing_else(workspace):
    send(workspace, "same", [call()], [call()])
    send(workspace, "numbers", [call()], [call(sequence=2)])
    send(workspace, "groups", [call()], [call(group="1")])
    send(workspace, "generations", [call()], [call(generation=1)])
    send(workspace, "backends", [call()], [call("nccl:all_reduce")])
    send(workspace, "operations", [call()], [call("gloo:broadcast")])
    send(workspace, "twice", [call(), call(at=2000)], [call()])
    send(workspace, "unnumbered", [call(sequence=None)], [call(sequence=None)])
    send(workspace, "by hand", *[[otlp.span("all_reduce", kind="range")]] * 2)
    send(workspace, "no launcher", [call()], [call()], run=False)
    assert dict(
        workspace.sql(
            """select service, list(distinct (unmatched, collective is not null))
               from collectives group by 1"""
        )
    ) == {
        "same": [(None, True)],
        **{
            key: [("only one rank", False)]
            for key in ("numbers", "groups", "generations", "backends")
        },
        "operations": [("operations differ", False)],
        "twice": [("ranks repeat", False)],
        **{key: [("no sequence number", False)] for key in ("unnumbered", "by hand")},
        "no launcher": [("run is uncertain", False)],
    }


def test_each_attempt_of_a_restarted_job_is_matched_by_itself(workspace):
    for attempt in range(3):
        for rank in range(2):
            labels = {"gputrail.run": "job", "gputrail.rank": rank, "host.name": "ab"[rank]}
            labels["process.pid"] = 100 + attempt
            workspace.send(otlp.message([call(at=attempt * 10**10 + rank, bytes=attempt)], labels))
    assert workspace.sql(
        """select list(bytes), list(rank order by rank), any_value(unmatched)
           from collectives group by collective order by 1"""
    ) == [([attempt] * 2, [0, 1], None) for attempt in range(3)]


def test_a_wait_is_given_only_where_the_calls_show_it(workspace):
    def early_and_late(late_at=600, **more):
        return [call(ns=1000, **more)], [call(at=late_at, ns=200, **more)]

    send(workspace, "one host", *early_and_late())
    send(workspace, "two clocks", *early_and_late(late_at=10**12), hosts="ab")
    send(workspace, "rank missing", *early_and_late(ranks="0:2:1"))
    send(workspace, "one way", *early_and_late(name="gloo:broadcast"))
    send(workspace, "launch only", *early_and_late(name="nccl:all_reduce"))
    assert dict(
        workspace.sql("select service, list(waited_ns order by rank) from collectives group by 1")
    ) == {
        "one host": [600, 0],
        "two clocks": [800, 0],
        **{key: [None, None] for key in ("rank missing", "one way", "launch only")},
    }


def test_a_groups_ranks_are_expanded_and_nonsense_is_no_error(workspace):
    texts = ["0:6:2,9:7:-1,11:11:1", "0:2000000000:1", "1:5:0", "x", "", "1:2", "9" * 30 + ":1:1"]
    spans = [call(at=at, ranks=text, sequence="x", bytes=1e300) for at, text in enumerate(texts)]
    send(workspace, "odd", spans)
    assert workspace.sql(
        "select group_ranks, sequence, bytes from collectives order by start_ns"
    ) == [
        ([0, 2, 4, 6, 9, 8, 7, 11], None, None),
        *[([], None, None)] * 6,
    ]


def traced_rank(rank, kernel_starts):
    """An all-reduce with NCCL's own range around its launch, a send, and a kernel with no call."""
    group = {"Process_Group_Name": "3", "Process_Group_Ranks": "[0, 1]", "dtype": "BFloat16"}
    sizes = {"In_msg_nelems": 50, "Out_msg_nelems": 50, "Seq": 7}
    events = [
        event(
            "cpu_op", "record_param_comms", 100, 50, Collective_name="allreduce", **group, **sizes
        ),
        event("user_annotation", "nccl:all_reduce", 105, 40),
        event("user_annotation", "ncclAllReduce", 110, 30),
        *launch(1, 115, KERNEL, kernel_starts, 1000 - kernel_starts),
        event("cpu_op", "record_param_comms", 200, 50, Collective_name="send", Dst_Rank=1, Seq=7),
        event("user_annotation", "nccl:send 0->1", 205, 40),
        event("cpu_op", "aten::mm", 300, 50),
        *launch(2, 310, KERNEL, 2000, 5),
    ]
    info = {"backend": "nccl", "rank": rank}
    return {"distributedInfo": info, "traceEvents": events, "baseTimeNanoseconds": BASE_NS}


def test_a_call_gets_its_kernels_time_and_a_traces_identity(workspace):
    files = [
        write(workspace.folder / f"rank{rank}.json", traced_rank(rank, kernel_starts))
        for rank, kernel_starts in enumerate([200, 900])
    ]
    assert import_traces(*files, service="traced", version="1")[0] == 0
    assert workspace.stored(
        f"""select kind, operation, process_group, group_ranks, sequence, bytes, peer, device,
                   called_ns - {BASE_NS}, duration_ns, waited_ns, unmatched
            from collectives where rank = 0 order by called_ns"""
    ) == [
        ("kernel", "all_reduce", "3", [0, 1], 7, 100, None, 1, 105_000, 800_000, 700_000, None),
        ("range", "send", *[None] * 4, 1, None, 205_000, 40_000, None, "point to point"),
        ("kernel", "all_reduce", *[None] * 5, 1, None, 5000, None, "no sequence number"),
    ]


@pytest.mark.real_traces
def test_real_traces_keep_their_groups_and_bytes(workspace):
    names = "a100-ddp-nccl", "multirank-rank0"
    assert import_traces(*(REAL / "kineto" / f"{name}.json.gz" for name in names))[0] == 0
    assert workspace.stored(
        """select process_group, group_ranks, count(*), sum(duration_ns),
                  min(duration_ns) filter (bytes = 4 * 7875584)
           from collectives where version = 'a100-ddp-nccl' group by all"""
    ) == [("0", [0, 1], 21, 46_876_493, 2_424_415)]
    assert workspace.stored(
        """select operation, count(*), max(bytes) from collectives
           where version != 'a100-ddp-nccl' and kind = 'kernel' group by all order by all"""
    ) == [("all_gather", 2, None), ("all_reduce", 4, 107_822_144), ("all_to_all", 4, 419_430_400)]
