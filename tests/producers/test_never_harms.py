"""The recorded program is never raised into, hung, or made to load anything heavy."""

import sys

import pytest

import gputrail
from tests.support import programs
from tests.support.workspace import wait_until

HEAVY = "pyarrow duckdb kafka pydantic pydantic_settings deltalake numpy opentelemetry typer rich"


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


def test_a_spool_of_a_newer_format_is_not_written(workspace):
    workspace.spool.mkdir()
    (workspace.spool / "format").write_text("2\n")
    done = workspace.python("assert not gputrail.start()")
    assert "newer gputrail" in done.stderr
    assert [file.name for file in workspace.spool.iterdir()] == ["format"]


def test_a_stuck_shipper_gives_the_program_one_warning(workspace):
    program = workspace.start(
        [sys.executable, workspace.script("gputrail.start(); input(); print('ran on')")]
    )
    wait_until(workspace.batches)
    address = workspace.dead_address()
    workspace.cli("ship", "--once", "--kafka", address, "--kafka-timeout-seconds", 1, expect=1)
    warning = program.stderr.readline()
    assert (f"cannot reach Kafka at {address}" in warning, "runs on" in warning) == (True, True)
    assert program.communicate("\n") == ("ran on\n", "")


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


def test_a_program_that_closes_every_descriptor_keeps_its_files_and_its_events(workspace):
    workspace.python("""
        gputrail.start()
        gputrail.flush(), time.sleep(0.2)
        os.closerange(3, 1000)
        files = [open(f"own{i}", "w") for i in range(20)]
        gputrail.mark("after")
        gputrail.stop()
    """)
    assert {file.stat().st_size for file in workspace.folder.glob("own*")} == {0}
    assert workspace.one("select ended, events_stored from processes") == ("stopped", 1)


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
