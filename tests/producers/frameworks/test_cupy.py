"""The real CuPy and its real memory pool, over a stand-in for cudaMalloc."""

import os
import sys
import textwrap

import pytest

from tests.support.cupy_env import cupy_packages
from tests.support.torch_env import PROGRAMS

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]


@pytest.fixture
def cupy(workspace, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{cupy_packages()}{os.pathsep}{PROGRAMS}")

    def run(source, **variables):
        start = "import no_gpu, cupy, threading\ngputrail.start()\n"
        return workspace.python(start + textwrap.dedent(source), **variables)

    return run


def test_arrays_count_once_in_the_ranges_that_are_open(cupy, workspace):
    done = cupy("""
    assert gputrail.instrument_cupy() and gputrail.instrument_cupy()
    with gputrail.range("outer"):
        kept = cupy.empty(1000, "u1")
        with gputrail.range("inner"):
            for _ in range(2):
                cupy.empty(4096, "u1"), cupy.empty(0)
    print(cupy.get_default_memory_pool().used_bytes())
    """)
    found = workspace.sql("""select name, path, device, bytes, freed_ns is null from allocations
        order by allocated_ns""")
    freed = ("cupy", "outer/inner", 1, 4096, False)
    assert found == [("cupy", "outer", 1, int(done.stdout), True), freed, freed]
    assert workspace.one("select memory_allocated from node_stats where name = 'outer'") == 9216


def test_every_thread_is_seen_however_and_whenever_it_began(cupy, workspace):
    done = cupy("""
    import ctypes
    from concurrent.futures import ThreadPoolExecutor

    def foreign(function):
        libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
        body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: function())
        assert libc.pthread_create(ctypes.byref(thread), None, body, None) == 0
        libc.pthread_join(thread, None)

    idle, busy, later = (ThreadPoolExecutor(1) for _ in range(3))
    idle.submit(int).result(), busy.submit(lambda: cupy.empty(1).size).result()
    gputrail.instrument_cupy()

    arrays = [cupy.empty(512, "u1") for _ in range(4)]
    pools = [lambda f, pool=pool: pool.submit(f).result() for pool in (idle, busy, later)]
    for run in (*pools, foreign):
        run(lambda: arrays.pop().size)
        run(lambda: cupy.empty(1024, "u1").size)
    """)
    assert done.stderr == ""
    found = workspace.sql("select bytes, count(*), count(freed_ns) from allocations group by 1")
    assert sorted(found) == [(512, 4, 4), (1024, 4, 4)]


def test_the_programs_own_hooks_work_beside_ours(cupy, workspace):
    done = cupy("""
    class Sizes(cupy.cuda.MemoryHook):
        def malloc_postprocess(self, mem_size, **_):
            print(mem_size)

    with Sizes():
        gputrail.instrument_cupy()
        cupy.empty(512, "u1")
    cupy.empty(1024, "u1")
    with Sizes():
        cupy.empty(2048, "u1")
    """)
    assert done.stdout.split() == ["512", "2048"]
    assert workspace.sql("select bytes from allocations order by 1") == [(512,), (1024,), (2048,)]


def test_an_allocation_that_fails_is_not_recorded(cupy, workspace):
    done = cupy("""
    gputrail.instrument_cupy()
    cupy.get_default_memory_pool().set_limit(1024)
    try:
        cupy.empty(4096, "u1")
    except cupy.cuda.memory.OutOfMemoryError:
        print("refused")
    cupy.empty(512, "u1")
    """)
    assert done.stdout == "refused\n"
    assert workspace.sql("select bytes from allocations") == [(512,)]


def test_gputrail_run_needs_no_change_to_the_program(cupy, workspace):
    done = workspace.cli("run", "--", sys.executable, "-c", "import no_gpu, cupy; cupy.empty(64)")
    assert done.stderr == ""
    assert workspace.sql("select name, bytes from allocations") == [("cupy", 512)]
    assert "cupy" in workspace.one("select sources from processes")


def test_the_hook_runs_no_python_in_which_a_ctrl_c_could_be_lost(cupy, workspace):
    done = cupy("""
    gputrail.instrument_cupy()
    cupy.empty(512, "u1")
    array, called = cupy.empty(512, "u1"), []
    sys.setprofile(lambda frame, *_: called.append(frame.f_code.co_filename))
    del array
    sys.setprofile(None)
    print([file for file in called if "cupy_pool" in file])
    """)
    assert done.stdout == "[]\n"
    assert workspace.one("select count(freed_ns) from allocations") == 2
