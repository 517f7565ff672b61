"""A range's time on a stream. The stand-in driver aborts on a call that would harm the program."""

import pytest

TIMES = "select path, round(duration_ns, -3) from spans where kind = 'gpu_range' order by all"
LOST = "select reason, events from losses"


@pytest.mark.parametrize("cuda", [12, 13])
def test_it_is_the_streams_time_and_arrives_after_the_host_has_moved_on(workspace, on_gpu, cuda):
    on_gpu(
        """
        first, second = gpu.Stream(), gpu.Stream()
        first.hold(), second.hold(), first.run(40_000_000)
        gputrail.step(3)
        with gputrail.range("outer", stream=first):
            first.run(2_000_000)
            with gputrail.range("inner", stream=second):
                second.run(7_000_000)
            gputrail.push_range("pushed", stream=first)
            first.run(3_000_000)
            gputrail.step()
            gputrail.pop_range()
        assert gputrail.flush()  # which must not wait for streams that never end
        first.hold(False), second.hold(False), time.sleep(0.1)
        """,
        cuda=cuda,
    )
    assert workspace.sql(TIMES) == [("outer", 5e6), ("outer/inner", 7e6), ("outer/pushed", 3e6)]
    assert workspace.stored(
        """select count(distinct g.stream), list(distinct [g.step, g.device]),
                  bool_and(g.name = r.name)
           from spans as g join spans as r on r.span_id = g.parent_span_id
           where g.kind = 'gpu_range'"""
    ) == [(2, [[3, 0]], True)]
    assert workspace.stored("select 'cuda_events' in sources from processes") == [(True,)]
    assert workspace.stored(LOST) == []


def test_a_start_behind_queued_work_is_visible_after_that_work(workspace, on_gpu):
    on_gpu(
        """
        stream = gpu.Stream()
        with gputrail.range("idle", stream=stream):
            stream.run(300_000_000)
        with gputrail.range("queued", stream=stream):
            stream.run(1_000_000)
        time.sleep(0.4)
        """
    )
    [(_, idle_end), (queued_start, _)] = workspace.sql(
        "select start_ns, start_ns + duration_ns from spans where kind = 'gpu_range' order by name"
    )
    assert queued_start > idle_end - 100_000_000


# Only the attributes that gputrail reads; the real classes need a GPU.
FRAMEWORKS = """
    from types import SimpleNamespace as Fake
    def torch_stream(stream, device=0):
        return Fake(cuda_stream=stream.handle.value or 0, device_index=device)
    def cupy_stream(stream):
        return Fake(ptr=stream.handle.value or 0, device_id=-1, wait_event=None)
    default, side = gpu.Stream(0), gpu.Stream()
    default.hold(), side.hold()
    def work(name, **where):
        with gputrail.range(name, **where):
            default.run(1_000_000), side.run(2_000_000)
"""


def test_streams_of_pytorch_and_cupy_given_or_current(workspace, on_gpu):
    done = on_gpu(
        FRAMEWORKS
        + """
    work("a given by torch", stream=torch_stream(side))
    work("b given by cupy", stream=cupy_stream(side))
    work("c default", device=True)
    sys.modules["torch.cuda"] = Fake(is_initialized=lambda: True, current_stream=lambda: current)
    current = torch_stream(side)
    work("d current in torch", device=True)
    current = torch_stream(default)
    work("e default in torch", device=True)
    sys.modules["cupy.cuda"] = Fake(get_current_stream=lambda: cupy_stream(side))
    work("f current in cupy", device=True)
    work("a number is a label", device=1, stream=side.handle.value)
    work("memory is no stream", stream=Fake(ptr=12345, device_id=0))
    default.hold(False), side.hold(False), time.sleep(0.1)
    """
    )
    assert [ns / 1e6 for _, ns in workspace.sql(TIMES)] == [2, 2, 1, 2, 1, 2]
    assert done.stderr.count("gives no stream time") == 1


def test_a_default_stream_of_another_device_and_a_thread_with_no_context(workspace, on_gpu):
    on_gpu(
        FRAMEWORKS
        + """
    import ctypes, threading
    work("no context yet", stream=torch_stream(default, 1))
    active = ctypes.c_int()
    gpu.driver.cuDevicePrimaryCtxGetState(1, ctypes.byref(ctypes.c_int()), ctypes.byref(active))
    assert not active
    gpu.initialise(1), gpu.initialise(0)
    work("other device", stream=torch_stream(default, 1))
    def elsewhere():
        with gputrail.range("other thread", stream=torch_stream(default)):
            gpu.driver.cuCtxGetCurrent(ctypes.byref(context))
    context = ctypes.c_void_p(1)
    thread = threading.Thread(target=elsewhere)
    thread.start(), thread.join(), default.hold(False), time.sleep(0.1)
    assert context.value is None
    """
    )
    assert workspace.sql("select name, device from spans where kind = 'gpu_range' order by 1") == [
        ("other device", 1),
        ("other thread", 0),
    ]
    assert workspace.stored(LOST) == [("stream_time", 1)]


def test_a_decorator_times_each_call_also_when_it_fails_or_was_copied(workspace, on_gpu):
    on_gpu(
        """
        import contextlib, copy
        default = gpu.Stream(0)
        default.hold()
        @copy.deepcopy(gputrail.range("f", device=True))
        def f(ms):
            default.run(ms * 1_000_000)
            1 / (ms - 2)
        for ms in (1, 2):
            with contextlib.suppress(ZeroDivisionError):
                f(ms)
        default.hold(False), time.sleep(0.1)
        """
    )
    assert workspace.sql(TIMES) == [("f", 1e6), ("f", 2e6)]


def test_a_graph_capture_is_neither_joined_nor_spoiled(workspace, on_gpu):
    on_gpu(
        """
        captured, other = gpu.Stream(blocking=True), gpu.Stream()
        with gputrail.range("around", stream=captured):
            with gputrail.range("into the capture", stream=captured):
                captured.begin_capture()
            with gputrail.range("inside", stream=captured), gputrail.range("legacy", device=True):
                with gputrail.range("beside", stream=other), gputrail.range("too", stream=other):
                    pass
            gputrail.flush()  # which asks for events from another thread
            captured.end_capture()
        """
    )
    names = workspace.sql("select name from spans where kind = 'gpu_range' order by 1")
    assert names == [("around",), ("beside",), ("too",)]
    assert workspace.stored(LOST) == [("stream_time", 1)]


def test_the_pool_is_bounded_and_used_again(workspace, on_gpu):
    done = on_gpu(
        """
        stream = gpu.Stream()
        for _ in range(2):
            stream.hold()
            for _ in range(5000):
                with gputrail.range("r", stream=stream):
                    pass
            stream.hold(False), gputrail.flush()
        assert gpu.driver.stand_in_events() <= 2 * 4096 + 1
        stream.hold()
        with gputrail.range("r", stream=stream):
            pass
        """
    )
    assert dict(workspace.sql("select kind, execution_count from node_stats")) == {
        "range": 10_001,
        "gpu_range": 2 * 4096,
    }
    assert workspace.stored(LOST) == [("stream_time", 10_001 - 2 * 4096)]
    assert done.stderr.count("stream time could not be measured") == 1


def test_events_of_a_context_that_was_reset_are_not_touched(workspace, on_gpu):
    on_gpu(
        """
        gpu.Stream(0).hold()
        with gputrail.range("across", device=True):
            with gputrail.range("before", device=True):
                pass
            gputrail.flush()
            gpu.driver.stand_in_reset(0)
        with gputrail.range("after", device=True):
            pass
        """
    )
    assert [path for path, _ in workspace.sql(TIMES)] == ["after"]
    assert workspace.stored(LOST) == [("stream_time", 2)]


def test_with_no_driver_a_range_is_only_host_time(workspace):
    done = workspace.python('gputrail.start()\nwith gputrail.range("r", device=True): pass')
    assert done.stderr == ""
    assert workspace.sql("select kind from spans") == [("range",)]
    assert "not initialised CUDA" in workspace.one(
        "select sources_off->>'cuda_events' from processes"
    )
