"""Kernels that were really recorded, through the stand-ins, in diff and stragglers."""

# Two processes report one made-up timeline. In "late", rank 1's gemm takes 3 ms for 2.
RANK = """
    for version, slowest_ms in [("even", 2), ("late", 3)]:
        gputrail.start(service="job", version=version, rank={rank})
        own_ns = 10**6 * (slowest_ms if {rank} else 2)
        step_ns = 10**6 * (slowest_ms + 1)
        for _ in range(20):
            at_ns = 1_800_000_000 * 10**9 + slowest_ms * 10**9 + gputrail.step() * step_ns
            with gputrail.range("forward"):
                gpu.launch("gemm", start_ns=at_ns, duration_ns=own_ns)
            rest = dict(start_ns=at_ns + own_ns, duration_ns=step_ns - own_ns)
            gpu.launch("ncclDevKernel_AllReduce", **rest)
        gputrail.flush()
"""


def test_a_slow_gpu_is_a_straggler_and_a_regression(workspace, on_gpu):
    for rank in (0, 1):
        on_gpu(RANK.format(rank=rank))
    assert workspace.sql(
        "select version, rank, extra_path, extra_kind, late_ns / step_count from stragglers "
        "where verdict != 'on time'"
    ) == [("late", 1, "forward", "kernel", 1_000_000)]
    assert workspace.stored(
        "select change, basis, added_ns from diff(a := 'even', b := 'late') where name = 'gemm'"
    ) == [("slower", "step", 500_000)]
