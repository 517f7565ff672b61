"""Simulated jobs, in which the true waits are known. Each is a service of one store."""

import io
import random

import pytest

import gputrail
from gputrail.schemas.models.reports import Format, Selection
from gputrail.sinks.reports.stragglers import print_stragglers
from tests.support import otlp

MS = 1_000_000
HOUR_NS = 3600 * 10**9
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"


def simulate(
    work_ms, steps=30, name=ALL_REDUCE, kind="kernel", stepped=True, waits=True, phases=None
):
    """Each rank's spans. A step is work and then a collective, for each group of each phase."""
    jitter = random.Random(1).uniform
    ranks = range(len(work_ms))
    now, spans = [otlp.EPOCH_NS for _ in ranks], [[] for _ in ranks]

    def add(rank, name, ns, step, path):
        more = {"step": step} if stepped else {}
        spans[rank].append(otlp.span(name, ns, now[rank], kind=kind, path=path, **more))
        now[rank] += ns

    for step in range(steps):
        for rank in ranks:
            ms = work_ms[rank](step) if callable(work_ms[rank]) else work_ms[rank]
            add(rank, "gemm", int(ms * MS * jitter(0.98, 1.02)), step, "forward")
        for group in [group for phase in phases for group in phase] if phases else [ranks]:
            last = max(now[rank] for rank in group)
            for rank in group:
                add(rank, name, last - now[rank] + MS if waits else 1000, step, "sync")
                if phases:
                    named = otlp.key_values({"Process Group Name": str(group)})
                    spans[rank][-1].attributes.extend(named)
        if not waits:
            now = [max(now) for _ in ranks]
    return spans


def messages(service, job, skew_ns=0, later_ns=0, ranked=True):
    """With a skew, each rank has a host and a clock of its own."""
    for rank, spans in enumerate(job):
        for span in spans:
            span.start_time_unix_nano += rank * skew_ns + later_ns
            span.end_time_unix_nano += rank * skew_ns + later_ns
        labels = {"service.name": service, "host.name": f"h{rank * bool(skew_ns)}"}
        labels |= {"process.pid": 100 + rank, "start": later_ns}
        yield otlp.message(spans, labels | ({"gputrail.rank": rank} if ranked else {}))


def judge(workspace, *jobs):
    """By service, each run's and rank's verdict, or the reason why there is none."""
    workspace.send(*(message for job in jobs for message in job))
    return dict(
        workspace.sql(
            "select service, list(coalesce(reason, verdict) order by run, pid) "
            "from stragglers group by service"
        )
    )


def findings(workspace, service):
    with gputrail.Store(workspace.store) as store:
        return print_stragglers(store, Selection(service), Format.TABLE, io.StringIO())


def test_the_late_rank_is_found_with_its_cost_and_cause_whatever_the_clocks_say(workspace):
    assert judge(workspace, messages("s", simulate([10, 10, 15, 10]), skew_ns=-HOUR_NS)) == {
        "s": ["on time", "on time", "late", "on time"]
    }
    assert workspace.stored(
        "select confidence, extra_path, late_ns, extra_ns, step_ns, outside_ns, waited_ns "
        "from stragglers where rank = 2"
    ) == [("high", "forward", *(pytest.approx(ms * MS, rel=0.03) for ms in (145, 145, 16, 15, 0)))]
    [finding] = findings(workspace, "s")
    assert "rank 2 is late (high confidence" in finding


def test_ranks_are_matched_through_cuts_losses_reruns_and_groups(workspace):
    def cut(job):
        return [job[0][7:], job[1][:-10]]

    lossy = simulate([10, 15])
    del lossy[0][21]
    stepless_lossy = simulate([10, 15], stepped=False)
    del stepless_lossy[0][21], stepless_lossy[1][41]
    groups = [[(0, 1), (2, 3)], [(0, 2), (1, 3)]]
    second = ["on time", "late"]
    assert judge(
        workspace,
        messages("clean", simulate([10, 10, 10])),
        messages("cut", cut(simulate([10, 15])), skew_ns=HOUR_NS),
        messages("cut, no steps", cut(simulate([10, 15], stepped=False))),
        messages("no steps, two hosts", simulate([10, 15], stepped=False), skew_ns=HOUR_NS),
        messages("lossy", lossy),
        messages("lossy, no steps", stepless_lossy),
        messages("no ranks", simulate([10, 15], name="ncclDevKernel_SendRecv"), ranked=False),
        messages("twice", simulate([10, 15])),
        messages("twice", simulate([15, 10]), later_ns=HOUR_NS),
        messages("groups", simulate([10, 15, 10, 10], phases=groups)),
        messages("two of four", simulate([10, 15, 15, 10])),
        messages("gloo", simulate([10, 15], name="gloo:all_reduce", kind="range")),
        messages("one stall", simulate([10, lambda step: 500 if step == 9 else 10])),
        messages("cold start", simulate([10, lambda step: 10 if step else 500])),
        messages("three steps", simulate([10, 15], steps=4)),
    ) == {
        "clean": ["on time"] * 3,
        "cut": second,
        "cut, no steps": second,
        "no steps, two hosts": second,
        "lossy": second,
        "lossy, no steps": second,
        "no ranks": second,
        "twice": [*second, "late", "on time"],
        "groups": [*second, "on time", "on time"],
        "two of four": [*second, "late", "on time"],
        "gloo": second,
        "one stall": ["on time", "maybe late"],
        "cold start": ["on time"] * 2,
        "three steps": ["on time", "maybe late"],
    }
    assert "no straggler among the 3 ranks" in findings(workspace, "clean")[0]


def test_what_cannot_be_told_is_never_on_time(workspace):
    def enqueued():
        return simulate([10, 15], name="nccl:all_reduce", kind="range", waits=False)

    free = [simulate([ms], name="other")[0] for ms in (10, 15)]
    assert judge(
        workspace,
        messages("alone", simulate([10])),
        messages("async", enqueued()),
        messages("async, two hosts", enqueued(), skew_ns=HOUR_NS),
        messages("broadcast", simulate([10, 15], name="ncclDevKernel_Broadcast_RING_LL")),
        messages("pipeline", simulate([10, 15, 10], name="ncclDevKernel_SendRecv")),
        messages("other partners", simulate([10, 15], name="ncclDevKernel_SendRecv", waits=False)),
        messages("two jobs", simulate([10, 15])),
        messages("two jobs", simulate([10, 15]), later_ns=MS),
        messages("short", simulate([10, 10], steps=2)),
        messages("unnamed waits", simulate([10, 15], name="other")),
        messages("no waits", free),
        messages(
            "busy", simulate([10, lambda step: 10 if step % 3 else 17], 60, "barrier", "range")
        ),
    ) == {
        "alone": ["only one rank"],
        "async": ["times disagree"] * 2,
        "async, two hosts": ["times disagree"] * 2,
        "broadcast": ["one way"] * 2,
        "pipeline": ["point to point"] * 3,
        "other partners": ["point to point"] * 2,
        "two jobs": ["ranks repeat"] * 4,
        "short": ["too few collectives"] * 2,
        "unnamed waits": ["no collectives seen"] * 2,
        "busy": ["on time", "uneven waits"],
        "no waits": ["no collectives seen", "late"],
    }
    assert "cannot tell: only one rank" in findings(workspace, "alone")[0]
    assert findings(workspace, "absent")[0].startswith("no collectives seen")
