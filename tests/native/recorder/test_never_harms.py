"""The recorded program is never raised into, hung, or made to load anything heavy."""

import sys

import pytest

import gputrail
from tests.support import programs

HEAVY = "pyarrow duckdb kafka pydantic deltalake numpy opentelemetry click rich"


def test_recording_imports_nothing_heavy(workspace):
    source = (
        programs.EVERYTHING
        + f"""
    gputrail.add_profiler(gputrail.NullProfiler())
    gputrail.NativeProfiler().start_capture()
    list(gputrail.range(lambda: (yield))())
    gputrail.ProfilerError, gputrail.stop()
    print([name for name in {HEAVY.split()} if name in sys.modules])
    """
    )
    assert workspace.python(source).stdout.splitlines()[-1] == "[]"


def test_before_start_every_call_does_nothing(workspace):
    with gputrail.range("r", flops=1) as entered:
        entered.set(x=1), gputrail.mark("m"), gputrail.message("t"), gputrail.step()
        gputrail.push_range("p"), gputrail.pop_range()
        gputrail.register_allocation(1, 2, "a"), gputrail.unregister_allocation(1)
    assert (gputrail.flush(), gputrail.stop(), gputrail.is_recording()) == (False, None, False)
    assert not workspace.spool.exists()


def test_an_unwritable_spool_gives_one_warning(workspace):
    (workspace.folder / "a file").touch()
    spool = str(workspace.folder / "a file" / "spool")
    done = workspace.python(
        programs.EVERYTHING + "    gputrail.start()\n", GPUTRAIL_SPOOL=spool, PYTHONWARNINGS="error"
    )
    (warning,) = done.stderr.splitlines()
    assert (spool in warning, "GPUTRAIL_SPOOL" in warning, done.stdout) == (True, True, "6301\n")


def test_a_spool_that_stops_taking_writes_gives_one_warning_and_exact_counts(workspace):
    done = workspace.python("""
        import resource
        gputrail.start()
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
        for _ in range(3):
            for _ in range(100): gputrail.mark("dropped")
            assert not gputrail.flush()
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        gputrail.mark("kept")
    """)
    (warning,) = done.stderr.splitlines()
    assert "cannot write to the spool" in warning
    assert workspace.sql("select name from spans") == [("kept",)]
    assert workspace.sql("select reason, events from losses") == [("spool_unwritable", 300)]


@pytest.mark.parametrize(("version", "cause"), [(2, "a newer gputrail"), (0, "no release")])
def test_a_spool_of_another_format_is_not_written(workspace, version, cause):
    workspace.spool.mkdir()
    (workspace.spool / "format").write_text(f"{version}\n")
    done = workspace.python("assert not gputrail.start()")
    assert f"has format {version}" in done.stderr
    assert cause in done.stderr
    assert [file.name for file in workspace.spool.iterdir()] == ["format"]


@pytest.mark.parametrize(
    "call",
    [
        "gputrail.range('r', flops='many', cache_misses=-1, color='mauve')",
        "gputrail.range('r', flops=float('nan'), attributes=3)",
        "gputrail.range('r', loss=Tensor(), flops=Tensor())",
        "gputrail.range('r', **{f'k{i}': 'v' * 999 for i in range(99)})",
        "gputrail.range('r', attributes={'gputrail.kind': 'kernel', 5: 5})",
        "(gputrail.register_allocation(None, -1), gputrail.step('x'), gputrail.range('r'))[2]",
    ],
)
def test_unusable_values_cost_one_warning_and_the_range_is_kept(workspace, call):
    done = workspace.python(f"""
        class Tensor:  # reading its value would wait for the GPU
            __float__ = __index__ = __str__ = __repr__ = item = lambda self: os._exit(9)
        gputrail.start()
        for _ in range(3):
            with {call}: pass
    """)
    assert len(done.stderr.splitlines()) == 1
    assert workspace.sql("select kind, name, execution_count, flops from node_stats") == [
        ("range", "r", 3, None)
    ]


def test_too_many_names_fold_into_one_that_keeps_the_total(workspace):
    done = workspace.python("""
        gputrail.start()
        for i in range(70_000):
            with gputrail.range(f"request {i}"): pass
            if i % 10_000 == 0: gputrail.flush()
    """)
    assert len(done.stderr.splitlines()) == 1
    counts = dict(
        workspace.sql("select name = '(overflow)', sum(execution_count) from node_stats group by 1")
    )
    assert counts == {False: 65_535, True: 70_000 - 65_535}


def test_a_child_that_closes_every_descriptor_keeps_its_files_and_its_events(workspace):
    workspace.python("""
        gputrail.start()
        for child in range(100):
            if os.fork() == 0:
                for _ in range(20):  # while the child's recorder writes its first batch
                    os.closerange(3, 256)
                    files = [os.open(f"own{i}", os.O_WRONLY | os.O_CREAT) for i in range(3)]
                    time.sleep(0)
                    assert files == [3, 4, 5] and all(os.fstat(f).st_size == 0 for f in files)
                gputrail.mark("after")
                gputrail.stop()
                os._exit(0)
            assert os.wait()[1] == 0
    """)
    assert {file.stat().st_size for file in workspace.folder.glob("own*")} == {0}
    assert workspace.one("select count(*) from spans") == 100
    assert workspace.sql("from losses") == []


def test_the_recorder_does_not_hold_the_programs_pipes_open(workspace):
    source = "gputrail.start(); os.close(1); input()"
    assert workspace.start([sys.executable, workspace.script(source)]).stdout.read() == ""


def test_an_exception_from_a_signal_handler_is_never_swallowed(workspace):
    done = workspace.python("""
        def preempted(*_): raise TimeoutError
        signal.signal(signal.SIGALRM, preempted)
        gputrail.start()
        def busy():
            signal.setitimer(signal.ITIMER_REAL, 0.0005)
            deadline = time.monotonic() + 10
            while time.monotonic() < deadline: gputrail.mark("m", color="green")
            sys.exit("swallowed")
        for _ in range(50):
            try: busy()
            except TimeoutError: pass
    """)
    assert done.stderr == ""


def test_flush_says_when_a_full_spool_took_nothing(workspace):
    source = "gputrail.start(); gputrail.mark('m'); print(gputrail.flush())"
    assert workspace.python(source, GPUTRAIL_SPOOL_BYTES="1").stdout == "False\n"


def test_exit_is_clean_with_daemon_threads_still_recording(workspace):
    done = workspace.python("""
        import threading
        gputrail.start()
        gputrail.add_profiler(gputrail.NullProfiler())
        def busy(flushes):
            while True:
                with gputrail.range("r"): flushes and gputrail.flush()
        for i in range(4): threading.Thread(target=busy, args=[i % 2], daemon=True).start()
        time.sleep(0.1)
    """)
    assert done.stderr == ""
    assert workspace.one("select ended, events_stored > 0 from processes") == ("stopped", True)
