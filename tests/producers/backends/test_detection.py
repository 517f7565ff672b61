import pytest

from gputrail.producers.backends.detection import installed_tools
from tests.producers.backends.programs import outcomes, program

ACTIVE = "def active(): print(*(each.backend() for each in gputrail.active_profilers()))"


@pytest.fixture
def run(workspace, compiled):
    """With both tools attached. The NVTX one does not exist, which NVTX passes over in silence."""
    attached = {
        "LD_PRELOAD": compiled("stand_in_renderdoc.c", "librenderdoc.so"),
        "NVTX_INJECTION64_PATH": str(workspace.folder / "libother.so"),
    }
    return lambda source, **more: workspace.python(program(ACTIVE, source), **attached, **more)


def test_with_no_tool_nothing_is_imported_for_one(workspace):
    done = workspace.python("""
        before = set(sys.modules)
        gputrail.start(), gputrail.stop()
        words = "ctypes", "_profiler", "producers.profiler", "backends", "shutil"
        print([name for name in set(sys.modules) - before if any(w in name for w in words)])
    """)
    assert done.stdout == "[]\n"


def test_start_adds_the_attached_tools_and_stop_removes_them(run):
    done = run("""
        active()
        gputrail.start(), gputrail.start(version="2"), active()
        gputrail.remove_profiler(gputrail.active_profilers()[1]), gputrail.start(), active()
        gputrail.stop(), active()
        gputrail.start(), active()
    """)
    both = "custom nsight renderdoc"
    assert (outcomes(done), done.stderr) == (["", both, "custom renderdoc", "", both], "")


@pytest.mark.parametrize(("off", "left"), [("nsight", "renderdoc"), ("renderdoc", "nsight")])
def test_a_disabled_tool_is_not_added(run, off, left):
    assert run("gputrail.start(), active()", GPUTRAIL_DISABLE=off).stdout == f"custom {left}\n"


def test_a_users_profiler_takes_the_place_of_the_detected_one_and_outlives_stop(run):
    done = run("""
        own = NvtxProfiler()
        gputrail.start(), gputrail.add_profiler(own), active()
        print(own in gputrail.active_profilers())
        gputrail.remove_profiler(own), active()
        gputrail.add_profiler(own), gputrail.stop(), active()
    """)
    assert outcomes(done) == [
        "custom nsight renderdoc",
        "True",
        "custom nsight renderdoc",
        "nsight",
    ]


def test_detected_tools_that_cannot_capture_leave_the_recorder_to_it(run, workspace):
    done = run("""
        variable(ctypes.CDLL(None), "has_device").value = 0
        gputrail.start()
        for _ in range(2):
            gputrail.mark(gputrail.start_capture()), gputrail.end_capture()
        with gputrail.range(gputrail.trigger_capture()):
            pass
        attempt(gputrail.end_capture)
    """)
    assert workspace.sql("select name = capture_id from spans") == [(True,)] * 3
    assert outcomes(done) == ["NoCaptureInProgress"]
    nsight, renderdoc = done.stderr.splitlines()
    assert "without nsight" in nsight
    assert "without renderdoc" in renderdoc


def test_a_detected_tool_is_ended_only_if_gputrail_started_it(run):
    done = run("""
        gputrail.start()
        RenderDocProfiler().start_capture()
        gputrail.start_capture(), gputrail.end_capture()
        attempt(RenderDocProfiler().end_capture)
    """)
    assert outcomes(done) == ["ok"]


def test_a_cuda_capture_that_one_thread_cannot_end_is_ended_later(run, compiled):
    done = run(f"""
        ctypes.CDLL({compiled("stand_in_cuda.c", "libcuda.so.1")!r}).use_gpu()
        gputrail.start(), gputrail.start_capture()
        in_threads(lambda: attempt(gputrail.end_capture))
    """)
    assert outcomes(done) == ["START", "ok", "STOP"]


def test_a_python_without_ctypes_still_records(workspace, compiled):
    done = workspace.python(
        "sys.modules['ctypes'] = None; print(gputrail.start())",
        LD_PRELOAD=compiled("stand_in_renderdoc.c", "librenderdoc.so"),
    )
    assert (done.stdout, "ctypes" in done.stderr) == ("True\n", True)


def test_installed_tools_are_found_and_not_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert installed_tools()["renderdoc"] is None
    for name in ("nsys", "qrenderdoc"):
        (tmp_path / name).write_text(f"#!/bin/sh\n: > {tmp_path}/ran\n")
        (tmp_path / name).chmod(0o755)
    assert installed_tools() == {
        "nsight": str(tmp_path / "nsys"),
        "renderdoc": str(tmp_path / "qrenderdoc"),
    }
    assert not (tmp_path / "ran").exists()
