"""NvtxProfiler beside gputrail's own NVTX injection, and on a stand-in CUDA driver."""

import pytest

from tests.producers.backends.programs import outcomes, program

WORK = """
    for _ in range(3):
        with gputrail.range("outer"), gputrail.range("inner"):
            gputrail.mark("mark"), gputrail.message("message")
"""
COUNTS = "select kind, name, count(*) from spans group by all order by all"


@pytest.fixture
def run(workspace, compiled):
    library = compiled("stand_in_cuda.c", "libcuda.so.1")
    loaded = f"cuda = ctypes.CDLL({library!r}); profiler = NvtxProfiler()"
    return lambda source: workspace.python(program(loaded, source))


@pytest.mark.parametrize("added", ["NvtxProfiler()", "Own()"])
def test_what_comes_back_through_nvtx_is_not_stored_again(workspace, added):
    source = f"""
        gputrail.start()
        import nvtx
        class Own(gputrail.NullProfiler):
            def push_range(self, name, color): nvtx.push_range(name)
            def pop_range(self): nvtx.pop_range()
            def mark(self, name, color): nvtx.mark(name)
        gputrail.add_profiler({added})
        with nvtx.annotate("the program's own"):
            pass
    """
    assert workspace.python(program(source, WORK)).stderr == ""
    assert workspace.sql(COUNTS) == [
        ("marker", "mark", 3),
        ("message", "message", 3),
        ("range", "inner", 3),
        ("range", "outer", 3),
        ("range", "the program's own", 1),
    ]


def test_a_direct_call_is_stored_once(workspace):
    source = """
        gputrail.start()
        profiler = NvtxProfiler()
        profiler.set_thread_name("named")
        pushed = profiler.push_range("direct", gputrail.ProfilerColor.ORANGE)
        profiler.mark("mark", gputrail.ProfilerColor(1, 2, 3, 4)), profiler.pop_range()
        print(pushed.name, profiler.backend(), profiler.is_available())
    """
    assert workspace.python(program(source)).stdout == "direct nsight False\n"
    assert workspace.sql("select name, path, color, thread_name from spans order by start_ns") == [
        ("direct", "direct", "#ffa500", "named"),
        ("mark", "direct", "#01020304", "named"),
    ]


def test_a_pop_too_many_leaves_the_programs_own_range_open(workspace):
    source = """
        gputrail.start()
        gputrail._native.nvtx_push("own", 0)
        NvtxProfiler().pop_range(), gputrail.mark("inside")
    """
    workspace.python(program(source))
    assert workspace.one("select path from spans where name = 'inside'") == "own"


def test_odd_names_and_colours_do_not_raise(workspace):
    source = r"""
        gputrail.start()
        profiler = NvtxProfiler()
        for name in 7, None, "nul\0inside", "\ud800", "x" * 100_000:
            profiler.push_range(name, "no colour"), profiler.pop_range()
            profiler.mark(name, None), profiler.message(name), profiler.set_thread_name(name)
    """
    workspace.python(program(source))
    assert workspace.one("select count(*) from spans") == 15


def test_a_driver_that_could_be_loaded_is_not(workspace, compiled):
    folder = compiled("stand_in_cuda.c", "libcuda.so.1").rpartition("/")[0]
    source = """
        profiler = NvtxProfiler()
        attempt(profiler.start_capture, profiler.trigger_capture, profiler.end_capture)
        print(is_mapped("libcuda"))
    """
    done = workspace.python(program(source), LD_LIBRARY_PATH=folder)
    assert outcomes(done) == ["NotAvailable", "NotAvailable", "NoCaptureInProgress", "False"]


def test_a_capture_is_one_start_and_one_stop(run):
    done = run("""
        cuda.use_gpu(), profiler.start_capture()
        attempt(NvtxProfiler().start_capture, profiler.trigger_capture)
        in_threads(lambda: (cuda.use_gpu(), attempt(profiler.start_capture)))
        NvtxProfiler().end_capture(), attempt(profiler.end_capture)
    """)
    assert outcomes(done) == ["START", *["CaptureInProgress"] * 3, "STOP", "NoCaptureInProgress"]


def test_each_answer_of_the_driver_has_its_error(run):
    done = run("""
        for variable(cuda, "forced_status").value in 0, 3, 999:
            attempt(profiler.start_capture)
        variable(cuda, "forced_status").value = 0
        cuda.use_gpu(), profiler.start_capture()
        in_threads(lambda: attempt(profiler.end_capture))
        profiler.end_capture()
    """)
    assert outcomes(done) == [*["NotAttached"] * 2, "BackendError", "START", "NotAttached", "STOP"]
    assert "999" in done.stdout


def test_a_trigger_captures_the_next_root_range_of_a_thread_that_uses_the_gpu(run):
    done = run("""
        def root(name):
            with gputrail.range(name):
                with gputrail.range("inner"):
                    pass
                print(name)
        cuda.use_gpu(), gputrail.add_profiler(profiler)
        with gputrail.range("running"):
            gputrail.trigger_capture(), root("nested")
        in_threads(lambda: root("loader"))
        root("next"), root("later")

        profiler.trigger_capture()
        with gputrail.range("triggered"):
            attempt(profiler.start_capture, profiler.end_capture)
        profiler.trigger_capture(), profiler.start_capture(), profiler.end_capture(), root("last")
    """)
    assert outcomes(done) == [
        *("nested", "loader", "START", "next", "STOP", "later"),
        *("START", "CaptureInProgress", "NoCaptureInProgress", "STOP"),
        *("START", "STOP", "last"),
    ]


def test_a_trigger_that_the_driver_refuses_warns_and_is_dropped(run):
    done = run("""
        cuda.use_gpu(), profiler.trigger_capture()
        for variable(cuda, "forced_status").value in 999, 0:
            profiler.push_range("r"), profiler.pop_range()
    """)
    (warning,) = done.stderr.splitlines()
    assert (done.stdout, "999" in warning) == ("", True)
