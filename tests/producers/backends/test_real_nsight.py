"""What real Nsight Systems sees, read from its SQLite export."""

import sys

import pytest

from tests.producers.backends.programs import program
from tests.support.workspace import GPUTRAIL

pytestmark = pytest.mark.heavy
MARK, THREAD_NAME, RANGE = 34, 39, 59  # Nsight's event types
CYAN, ORANGE = 0xFF00FFFF, 0xFFFFA500

# Each event with its thread's name and the innermost range around it.
EVENTS = f"""
    select event.eventType, event.text, event.color & 0xFFFFFFFF,
        (select text from NVTX_EVENTS where eventType = {THREAD_NAME}
            and globalTid = event.globalTid) as thread,
        (select text from NVTX_EVENTS where eventType = {RANGE} and globalTid = event.globalTid
            and start < event.start and end >= coalesce(event.end, event.start)
            order by start desc limit 1) as parent,
        count(*)
    from NVTX_EVENTS as event where eventType in ({MARK}, {RANGE})
    group by 1, 2, 3, 4, 5 order by 4, 2
"""
WORK = """
    def work(thread, steps):
        gputrail.set_thread_name(thread)
        for _ in range(steps):
            with gputrail.range("step", color="orange"):
                for _ in range(2):
                    with gputrail.range("läyer", color="#01020380"):
                        gputrail.mark("mark", color=0x112233)
                gputrail.message("said")
    in_threads(lambda: work("a", 50), lambda: work("b", 7))
"""
SEEN = [
    row
    for thread, steps in (("a", 50), ("b", 7))
    for row in (
        (RANGE, "läyer", 0x80010203, thread, "step", 2 * steps),
        (MARK, "mark", 0xFF112233, thread, "läyer", 2 * steps),
        (MARK, "said", CYAN, thread, "step", steps),
        (RANGE, "step", ORANGE, thread, None, steps),
    )
]
STORED = {"step": 57, "step/läyer": 114}


@pytest.mark.parametrize(
    "setup",
    [
        "gputrail.start()",
        "gputrail.start(); [gputrail.add_profiler(NvtxProfiler()) for _ in range(2)]",
    ],
    ids=["detected", "added as well"],
)
def test_nsight_and_the_store_each_have_every_event_once(nsight, workspace, setup):
    nsight.run(*nsight.profile, sys.executable, workspace.script(program(setup, WORK)))
    assert nsight.sql(EVENTS) == SEEN
    assert workspace.paths() == STORED


@pytest.mark.parametrize("outermost", ["nsys", "gputrail"])
def test_gputrail_run_leaves_nsights_injection_working(nsight, workspace, outermost):
    wrappers = [nsight.profile, [*GPUTRAIL, "run", "--"]]
    outer, inner = wrappers if outermost == "nsys" else reversed(wrappers)
    nsight.run(*outer, *inner, sys.executable, workspace.script(program(WORK)))
    assert nsight.sql(EVENTS) == SEEN
    # Not all paths: nsys makes NVTX calls of its own, which `gputrail run` around it records.
    assert {path: count for path, count in workspace.paths().items() if "step" in path} == STORED


def test_it_works_alone_and_stays_balanced_when_switched_inside_a_range(nsight, workspace):
    source = """
        profiler = NvtxProfiler()
        assert profiler.is_available()
        profiler.push_range("direct", gputrail.ProfilerColor.ORANGE)
        with gputrail.range("unseen"):
            gputrail.start()
        with gputrail.range("seen"):
            gputrail.stop()
        profiler.mark("still inside"), profiler.pop_range(), profiler.mark("outside")
    """
    nsight.run(*nsight.profile, sys.executable, workspace.script(program(source)))
    assert nsight.sql(EVENTS) == [
        (RANGE, "direct", ORANGE, None, None, 1),
        (MARK, "outside", CYAN, None, None, 1),
        (RANGE, "seen", CYAN, None, "direct", 1),
        (MARK, "still inside", CYAN, None, "direct", 1),
    ]
