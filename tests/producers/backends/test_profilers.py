import threading
import time

import pytest

import gputrail
from gputrail import GpuProfilerBackend, ProfilerColor


class Listener(gputrail.GpuProfiler):
    def __init__(self):
        self.heard = []
        for name in (
            "push_range",
            "pop_range",
            "mark",
            "message",
            "set_thread_name",
            "start_capture",
            "end_capture",
            "register_allocation",
            "unregister_allocation",
        ):
            setattr(self, name, lambda *args, name=name: self.heard.append((name, *args)))

    def backend(self):
        return GpuProfilerBackend.RGP


def call_everything(profiler):
    profiler.set_thread_name("t")
    pushed = profiler.push_range("r", ProfilerColor.RED)
    profiler.mark("m"), profiler.message("text")
    profiler.register_allocation(2**64 - 1, 8, "a"), profiler.unregister_allocation(2**64 - 1)
    profiler.pop_range()
    return pushed


def in_thread(function, *args):
    """So that the test's own thread keeps its name."""
    thread = threading.Thread(target=function, args=args)
    thread.start(), thread.join()


def test_only_backend_is_required_and_the_defaults_do_nothing(recording):
    with pytest.raises(TypeError, match="backend"):
        gputrail.GpuProfiler()
    profiler = gputrail.NullProfiler()
    profiler.start_capture(), profiler.trigger_capture(), profiler.end_capture()
    pushed = call_everything(profiler)
    time.sleep(0.001)
    assert (pushed.name, pushed.elapsed() >= 1_000_000) == ("r", True)
    assert (profiler.is_available(), profiler.backend()) == (False, "custom")
    assert recording.sql("from spans") == []


def test_the_back_ends_and_errors_are_the_contracts():
    assert list(GpuProfilerBackend) == [
        "nsight",
        "renderdoc",
        "pix",
        "metal_system_trace",
        "rgp",
        "custom",
    ]
    for name in (
        "NotAvailable",
        "NotAttached",
        "CaptureInProgress",
        "NoCaptureInProgress",
        "BackendError",
    ):
        assert issubclass(getattr(gputrail, name), gputrail.ProfilerError)
    assert all(hasattr(gputrail, name) for name in gputrail.__all__)


def test_the_native_profiler_records_and_tells_no_other(recording):
    listener, profiler = Listener(), gputrail.NativeProfiler()
    gputrail.add_profiler(listener)
    in_thread(call_everything, profiler)
    assert (profiler.is_available(), profiler.backend(), listener.heard) == (True, "custom", [])
    assert recording.sql("select kind, name, color, thread_name from spans order by span_id") == [
        ("range", "r", "#ff0000", "t"),
        ("marker", "m", "#00ffff", "t"),
        ("message", "text", None, "t"),
        ("alloc", "a", None, "t"),
        ("free", "a", None, "t"),
    ]


def test_several_profilers_each_hear_everything_once(recording):
    first, second = Listener(), Listener()
    for profiler in (first, second, first, gputrail.NativeProfiler()):
        gputrail.add_profiler(profiler)
    in_thread(call_everything, gputrail)
    assert (
        first.heard
        == second.heard
        == [
            ("set_thread_name", "t"),
            ("push_range", "r", ProfilerColor.RED),
            ("mark", "m", ProfilerColor.CYAN),
            ("message", "text"),
            ("register_allocation", 2**64 - 1, 8, "a"),
            ("unregister_allocation", 2**64 - 1),
            ("pop_range",),
        ]
    )
    assert recording.one("select count(*) from spans") == 5


def test_a_profiler_switched_inside_a_range_sees_balanced_calls():
    listener = Listener()
    with gputrail.range("unseen"):
        gputrail.add_profiler(listener)
        list(gputrail.range("generator")(lambda: (yield))())
        with gputrail.range("seen", color="#000080"):
            gputrail.remove_profiler(listener)
            gputrail.mark("unseen")
    stretch = [("push_range", "generator", ProfilerColor.CYAN), ("pop_range",)]
    assert listener.heard == [
        *stretch,
        *stretch,
        ("push_range", "seen", (0, 0, 128, 255)),
        ("pop_range",),
    ]


def test_a_failing_or_recursive_profiler_does_not_harm_the_program(recording, capsys):
    class Broken(gputrail.NullProfiler):
        def push_range(self, name, color):
            gputrail.push_range("its own"), gputrail.pop_range()
            raise RuntimeError("no driver")

    gputrail.add_profiler(Broken())
    for _ in range(2):
        with gputrail.range("r"):
            pass
    (warning,) = capsys.readouterr().err.splitlines()
    assert "no driver" in warning
    assert recording.paths() == {"r": 2, "its own": 2}


def test_an_interrupt_inside_a_profiler_still_reaches_the_program(workspace):
    done = workspace.python("""
        class Interrupted(gputrail.NullProfiler):
            def mark(self, name, color): raise KeyboardInterrupt
        gputrail.add_profiler(Interrupted())
        try:
            gputrail.mark("m")
            time.sleep(0.01)
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert done.stdout == "interrupted\n"


def test_capture_calls_say_what_is_wrong():
    profiler = gputrail.NativeProfiler()
    for call in (profiler.start_capture, profiler.trigger_capture, gputrail.start_capture):
        with pytest.raises(gputrail.NotAttached, match="start"):
            call()
    gputrail.start()
    with pytest.raises(gputrail.NoCaptureInProgress):
        profiler.end_capture()
    profiler.start_capture()
    for call in (gputrail.NativeProfiler().start_capture, gputrail.trigger_capture):
        with pytest.raises(gputrail.CaptureInProgress):
            call()
    gputrail.stop(), gputrail.start()
    assert profiler.start_capture()


def test_a_capture_that_one_profiler_refuses_opens_in_none(recording):
    class Refusing(gputrail.NullProfiler):
        def start_capture(self):
            raise OSError("busy")

    gputrail.add_profiler(Refusing())
    with pytest.raises(gputrail.BackendError, match="busy"):
        gputrail.start_capture()
    gputrail.mark("after")
    assert recording.sql("select capture_id from spans") == [(None,)]


def test_a_capture_marks_the_events_of_every_thread(recording):
    gputrail.mark("before")
    capture = gputrail.start_capture()
    with gputrail.range("inside"):
        in_thread(gputrail.mark, "on another thread")
    gputrail.end_capture()
    gputrail.mark("after")
    assert recording.sql("select capture_id from spans order by span_id") == [
        (None,),
        (capture,),
        (capture,),
        (None,),
    ]


def test_a_trigger_captures_the_next_root_range_or_else_the_next_step(recording):
    def root(name):
        with gputrail.range(name):
            gputrail.mark(f"in {name}")

    with gputrail.range("running"):
        by_root = gputrail.trigger_capture()
        root("nested")
    root("next"), root("later"), gputrail.step()
    by_step = gputrail.trigger_capture()
    root("same step"), gputrail.step(), root("a"), root("b"), gputrail.step(), root("c")
    gputrail.step(2), root("that number again")
    assert dict(
        recording.sql("select name, capture_id from spans where capture_id is not null")
    ) == {
        **dict.fromkeys(["next", "in next"], by_root),
        **dict.fromkeys(["a", "in a", "b", "in b"], by_step),
    }
