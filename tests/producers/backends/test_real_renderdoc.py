"""Real captures of an OpenGL ES program on Mesa's software driver."""

import re
import sys
from pathlib import Path

import pytest

from tests.producers.backends.programs import CAPTURES, outcomes, program

pytestmark = pytest.mark.heavy
SCENE = f"sys.path.append({str(Path(__file__).parent)!r}); from gl_scene import Scene"


@pytest.fixture
def run(renderdoc, workspace):
    def preloaded(source):
        script = workspace.script(program(SCENE, source))
        return renderdoc.run(sys.executable, script, LD_PRELOAD=renderdoc.library)

    return preloaded


@pytest.fixture
def captured(renderdoc, workspace):
    """For each capture in the store: the draws that RenderDoc finds in its file, and `columns`."""

    def rows(columns):
        return [
            (re.findall(r">draw (\w+)<", renderdoc.calls_in(path)), *rest)
            for path, *rest in workspace.sql(
                f"select attributes->>'rdc_path', {columns} {CAPTURES}"
            )
        ]

    return rows


def test_a_capture_holds_its_draws_and_is_found_by_its_id(renderdoc, workspace, captured):
    source = """
        scene = Scene()
        scene.draw("before")
        with gputrail.range("render"):
            print(gputrail.start_capture())
            scene.draw("first"), scene.draw("second")
            gputrail.end_capture()
        scene.draw("after")
    """
    script = workspace.script(program(SCENE, "gputrail.start()", source))
    done = renderdoc.run(renderdoc.command, "capture", "--wait-for-exit", sys.executable, script)
    (capture,) = re.findall(r"(?m)^[0-9a-f]{16}$", done.stdout)
    assert captured("capture_id, path, attributes->>'found_later'") == [
        (["first", "second"], capture, "render", "false")
    ]


def test_a_triggered_capture_is_recorded_at_a_later_range_or_at_exit(run, captured):
    done = run("""
        gputrail.start()
        scene = Scene()
        scene.present(), gputrail.trigger_capture()
        for frame in range(4):
            gputrail.step(frame)
            with gputrail.range("frame"):
                scene.draw(frame), scene.present()
        gputrail.step(4), RenderDocProfiler().trigger_capture()
        scene.present(), scene.draw("last"), scene.present(), gputrail.step(5)
    """)
    assert captured("step, attributes->>'found_later'") == [
        (["1"], 1, "true"),
        (["last"], 5, "true"),
    ]
    assert done.stderr == ""


def test_overlaps_are_refused_and_the_open_capture_is_unharmed(run, captured):
    done = run("""
        gputrail.start()
        scene, first, second = Scene(), RenderDocProfiler(), RenderDocProfiler()
        scene.present(), first.start_capture(), scene.draw("ours")
        attempt(first.start_capture, second.trigger_capture)
        in_threads(lambda: attempt(second.start_capture))
        second.end_capture()

        first.trigger_capture(), scene.present(), scene.draw("frame")
        attempt(first.start_capture, first.end_capture)
        scene.present()
    """)
    assert outcomes(done) == [*["CaptureInProgress"] * 4, "NoCaptureInProgress"]
    assert captured("kind") == [(["ours"], "marker"), (["frame"], "marker")]


def test_a_start_replaces_a_trigger_that_no_frame_has_met(run, captured):
    run("""
        gputrail.start()
        scene, profiler = Scene(), RenderDocProfiler()
        scene.present(), profiler.trigger_capture()
        profiler.start_capture(), scene.draw("asked"), profiler.end_capture()
        for _ in range(3):
            scene.draw("later"), scene.present()
    """)
    assert captured("kind") == [(["asked"], "marker")]


def test_with_no_graphics_context_the_recorder_captures_alone(run, workspace):
    done = run("""
        gputrail.start()
        attempt(RenderDocProfiler().start_capture)
        for _ in range(2):
            capture = gputrail.start_capture()
            gputrail.mark(capture), gputrail.end_capture()
    """)
    assert outcomes(done) == ["NotAttached"]
    assert workspace.sql("select name = capture_id from spans") == [(True,), (True,)]
    (warning,) = done.stderr.splitlines()
    assert "no Vulkan device or OpenGL context" in warning


def test_loaded_after_the_graphics_api_it_says_so(renderdoc, workspace):
    source = """
        scene = Scene()
        ctypes.CDLL("librenderdoc.so")
        attempt(RenderDocProfiler().start_capture)
    """
    done = renderdoc.run(sys.executable, workspace.script(program(SCENE, source)))
    assert re.fullmatch("NotAttached: .*loaded before the graphics API.*\n", done.stdout)


def test_a_capture_that_cannot_be_written_is_an_error_and_no_path(renderdoc, workspace):
    source = """
        gputrail.start()
        scene, profiler = Scene(), RenderDocProfiler()
        profiler.start_capture(), scene.draw("lost")
        attempt(profiler.end_capture)
    """
    script = workspace.script(program(SCENE, source))
    launch = "capture", "--wait-for-exit", "--capture-file", f"{script}/under_a_file"
    done = renderdoc.run(renderdoc.command, *launch, sys.executable, script)
    assert "BackendError" in outcomes(done)
    assert workspace.sql(CAPTURES) == []
