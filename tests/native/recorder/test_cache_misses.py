import sys
from pathlib import Path

import pytest

from tests.support import nvidia

TOUCH = """
    import mmap
    def touch(pages):
        memory = mmap.mmap(-1, pages * mmap.PAGESIZE, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        for page in range(pages):
            memory[page * mmap.PAGESIZE] = 1
"""
MISSES = "select name, cache_misses from node_stats"
WHY_OFF = "select any_value(sources_off->>'cache_misses') from processes"


@pytest.mark.heavy
def test_they_are_opt_in_and_null_where_the_machine_cannot_count_them(workspace):
    script = workspace.script(TOUCH + "    with gputrail.range(sys.argv[1]): touch(20_000)")
    workspace.cli("run", "--", sys.executable, script, "not asked")
    assert "GPUTRAIL_CACHE_MISSES=1" in workspace.one(WHY_OFF)
    workspace.cli(
        "run", "--service", "asked", "--cache-misses", "--", sys.executable, script, "asked"
    )
    misses, why_off = (
        dict(workspace.sql(MISSES)),
        workspace.one(WHY_OFF + " where service = 'asked'"),
    )
    assert misses["not asked"] is None
    if why_off is None:
        assert misses["asked"] > 0
    else:
        assert misses["asked"] is None
        assert "opt-in" not in why_off


def test_each_range_gets_its_own_threads_count(workspace, tmp_path):
    source = Path(__file__).with_name("count_page_faults.c")
    preload = nvidia.compile_program(source, tmp_path / "faults.so", "-shared", "-fPIC")
    workspace.python(
        TOUCH
        + """
    import asyncio, threading, nvtx
    gputrail.start()
    with gputrail.range("outer"):
        touch(2000)
        with nvtx.annotate("inner"):
            touch(3000)
        other = threading.Thread(target=gputrail.range("other thread")(touch), args=[8000])
        other.start(), other.join()
    with gputrail.range("given", cache_misses=7000):
        touch(1000)
    async def task():
        with gputrail.range("task"):
            touch(1000)
    asyncio.run(task())
    if os.fork() == 0:
        with gputrail.range("child"):
            touch(4000)
        sys.exit()
    os.wait()

    os.closerange(3, 100)
    files = [open(__file__, "rb", buffering=0) for _ in range(10)]
    with gputrail.range("after its descriptor was reused"):
        touch(1000)
    assert all(file.tell() == 0 for file in files)
    """,
        LD_PRELOAD=str(preload),
        GPUTRAIL_CACHE_MISSES="1",
    )
    if why_off := workspace.one(WHY_OFF):
        pytest.skip(why_off)
    thousands = {name: misses and misses // 1000 for name, misses in workspace.stored(MISSES)}
    assert thousands == {
        "outer": 5,
        "inner": 3,
        "other thread": 8,
        "given": 7,
        "task": None,
        "child": 4,
        "after its descriptor was reused": None,
    }
