"""Which rank a file, or a process in it, is."""

import pytest

from gputrail.producers.captures.topology.engines import rank_of
from gputrail.producers.captures.topology.verification import ranks_in
from gputrail.producers.importers.summary import summarize
from gputrail.schemas.config.topology import Replica
from tests.producers.importers.test_nsight import export, thread

VLLM, SGLANG = ".1798275432003401331.pt.trace.json.gz", ".trace.json.gz"


@pytest.mark.parametrize(
    ("engine", "layout", "name", "rank"),
    [
        ("vllm", {}, f"gputrail_dp0_pp1_tp1_dcp0_ep0_rank5{VLLM}", 5),
        ("vllm", {}, f"rank3_dp0_pp0_tp1_dcp0_ep0_rank1{VLLM}", 1),
        ("vllm", {"data_parallel": 2}, f"dp1_pp0_tp1_dcp0_ep5_rank1{VLLM}", 5),
        ("vllm", {"data_parallel": 2}, f"dp1_pp0_tp1_dcp0_ep5_rank5{VLLM}", 5),
        ("vllm", {}, f"rank0_41.async_llm{VLLM}", None),
        ("vllm", {}, "profiler_out_0.txt", None),
        ("sglang", {}, f"id-TP-3-EP-3{SGLANG}", 3),
        ("sglang", {}, f"id-TP-3-DP-1-DECODE{SGLANG}", 3),  # DP attention lies within TP
        ("sglang", {"data_parallel": 2, "pipeline_parallel": 2}, f"id-TP-1-DP-1-PP-1{SGLANG}", 7),
        ("sglang", {}, f"merged-id{SGLANG}", None),
    ],
)
def test_an_engines_file_names(engine, layout, name, rank):
    replica = Replica(name="r", engine=engine, address="localhost:1", ranks=8, **layout)
    assert rank_of(replica, name) == rank


@pytest.mark.parametrize(
    ("kernels", "ranks"),
    [
        ([(20, 5), (20, 5), (20, 4), (30, 4)], {30: 0, 20: 1}),
        ([(20, 5)], None),
        ([(20, 4), (30, 4)], None),
    ],
    ids=["in the order of their GPUs", "one is absent", "on one GPU"],
)
def test_the_workers_in_one_report(tmp_path, kernels, ranks):
    file = export(
        tmp_path / "report.sqlite",
        NVTX_EVENTS=["start end eventType text globalTid", (1, 2, 59, "front end", thread(10, 10))],
        CUPTI_ACTIVITY_KIND_KERNEL=[
            "start end globalPid deviceId",
            *((5, 6, thread(pid), device) for pid, device in kernels),
        ],
    )
    summary = summarize(file, tmp_path, lambda _: None)
    found = ranks_in(summary, (0, 1))
    assert (found and {summary.processes[n].pid: rank for n, rank in found.items()}) == ranks
