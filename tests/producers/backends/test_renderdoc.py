"""RenderDocProfiler on a stand-in library, which can be made to fail and counts overlaps."""

import pytest

from tests.producers.backends.programs import CAPTURES, outcomes, program


@pytest.fixture
def run(workspace, compiled):
    library = compiled("stand_in_renderdoc.c", "librenderdoc.so")
    loaded = f"tool = ctypes.CDLL({library!r})"
    return lambda source, first="": workspace.python(
        program(loaded, first, "profiler = RenderDocProfiler()", source)
    )


def paths(workspace):
    return [path for (path,) in workspace.sql(f"select attributes->>'rdc_path' {CAPTURES}")]


def test_a_library_that_could_be_loaded_is_not(workspace, compiled):
    folder = compiled("stand_in_renderdoc.c", "librenderdoc.so").rpartition("/")[0]
    source = """
        gputrail.start()
        profiler = RenderDocProfiler()
        attempt(profiler.start_capture, profiler.end_capture, profiler.trigger_capture)
        profiler.push_range("r"), profiler.mark("m"), profiler.message("t"), profiler.pop_range()
        print(profiler.backend(), profiler.is_available(), is_mapped("librenderdoc"))
        ctypes.CDLL("librenderdoc.so")
        print(profiler.is_available())
    """
    done = workspace.python(program(source), LD_LIBRARY_PATH=folder)
    assert outcomes(done) == [*["NotAvailable"] * 3, "renderdoc False False", "True"]
    assert "renderdoccmd capture" in done.stdout


@pytest.mark.parametrize("has_api", [True, False])
def test_the_api_is_asked_for_once(run, has_api):
    first = f"""
        variable(tool, "has_api").value = {has_api}
        in_threads(*[RenderDocProfiler] * 8)
    """
    source = """
        gputrail.start()
        attempt(profiler.trigger_capture)
        print(variable(tool, "api_requests").value)
    """
    done = run(source, first)
    assert outcomes(done) == ["ok" if has_api else "NotAvailable", "1"]


def test_of_many_threads_and_instances_one_opens_a_capture(run):
    done = run("""
        opened = []
        def race():
            try:
                opened.append(RenderDocProfiler().start_capture())
            except gputrail.CaptureInProgress:
                pass
        in_threads(*[race] * 8)
        attempt(profiler.trigger_capture, profiler.end_capture, profiler.end_capture)
        print(len(opened), *(variable(tool, name).value for name in ("starts", "frames_wanted")))
    """)
    assert outcomes(done) == ["CaptureInProgress", "ok", "NoCaptureInProgress", "1 1 0"]


def test_a_capture_from_the_ui_is_left_alone_and_recorded(run, workspace):
    done = run("""
        gputrail.start()
        variable(tool, "frames_wanted").value = 1
        tool.present()
        attempt(profiler.start_capture, profiler.trigger_capture, profiler.end_capture)
        print(*(variable(tool, name).value for name in ("capturing", "overlaps")))
        tool.present()
    """)
    assert outcomes(done) == [*["CaptureInProgress"] * 2, "NoCaptureInProgress", "1 0"]
    assert paths(workspace) == ["/captures/0.rdc"]


def test_each_failure_has_its_error_and_the_next_capture_works(run, workspace):
    done = run("""
        gputrail.start()
        variable(tool, "has_device").value = 0
        attempt(profiler.start_capture, profiler.end_capture)
        variable(tool, "has_device").value, variable(tool, "can_write").value = 1, 0
        attempt(profiler.start_capture, profiler.end_capture, profiler.start_capture)
        variable(tool, "capturing").value, variable(tool, "can_write").value = 0, 1
        attempt(profiler.end_capture, profiler.start_capture, profiler.end_capture)
    """)
    assert outcomes(done) == [
        *("NotAttached", "NoCaptureInProgress"),
        *("ok", "BackendError", "ok"),
        *("NoCaptureInProgress", "ok", "ok"),
    ]
    assert paths(workspace) == ["/captures/0.rdc"]


def test_neither_a_fork_nor_a_restart_records_a_capture_again(run, workspace):
    run("""
        gputrail.start()
        profiler.trigger_capture(), tool.present(), tool.present()
        if os.fork() == 0:
            gputrail.mark("child"), profiler.start_capture(), profiler.end_capture()
            sys.exit()
        assert os.wait()[1] == 0
        gputrail.stop(), gputrail.start(), gputrail.mark("parent")
    """)
    assert paths(workspace) == ["/captures/1.rdc", "/captures/0.rdc"]


def test_a_path_is_absolute_and_whole_or_else_left_out(run, workspace):
    done = run("""
        gputrail.start()
        folder = (ctypes.c_char * 1024).in_dll(tool, "folder")
        for folder.value in "é".encode(), b"/" + b"x" * 505, b"/" + b"x" * 506:
            profiler.start_capture(), profiler.end_capture()
    """)
    assert paths(workspace) == [f"{workspace.folder}/é/0.rdc", f"/{'x' * 505}/1.rdc", None]
    assert f"/{'x' * 506}/2.rdc" in done.stderr


def test_stop_ends_a_capture_that_gputrail_opened_in_a_detected_tool(run, workspace):
    done = run("""
        gputrail.start()
        print(gputrail.start_capture())
    """)
    assert workspace.sql(f"select capture_id {CAPTURES}") == [(done.stdout.strip(),)]


def test_a_users_own_instance_captures_once_and_in_the_recorders_capture(run, workspace):
    done = run("""
        gputrail.start()
        gputrail.add_profiler(profiler), gputrail.add_profiler(RenderDocProfiler())
        print(gputrail.start_capture())
        gputrail.end_capture()
    """)
    assert workspace.sql(f"select capture_id {CAPTURES}") == [(done.stdout.strip(),)]
    assert done.stderr == ""


def test_a_library_that_arrives_after_start_has_its_captures_recorded(workspace, compiled):
    source = f"""
        gputrail.start(), gputrail.add_profiler(RenderDocProfiler())
        tool = ctypes.CDLL({compiled("stand_in_renderdoc.c", "librenderdoc.so")!r})
        variable(tool, "captures").value = 2
    """
    workspace.python(program(source))
    assert sorted(paths(workspace)) == ["/captures/0.rdc", "/captures/1.rdc"]
