"""What holds for every compiler. These report compiles as a hook does, and need no library."""

import csv
import io
import json
import threading
import time

import jsonschema
import pytest

import gputrail
from gputrail.producers.frameworks.jit.compiles import Compile, Stage
from gputrail.schemas.models.jit_vocabulary import Phase
from tests import ROOT
from tests.support.jit_env import agreed_trace


def report(compiler="numba", function="f", error=None, **facts):
    done = Compile(compiler, function, "job.py:1")
    Stage(compiler, "parse", Phase.CAPTURE).end()
    vars(done).update(facts)
    done.end(error)


def nested():
    outer, stage = Compile("torch.compile", "outer"), Stage("torch.compile", "backend", None)
    gputrail.step()  # as another thread might
    report("triton", "inner")
    stage.end(), outer.end()


def test_a_compile_is_in_its_range_its_step_and_its_capture(recording):
    gputrail.step(7), gputrail.start_capture()
    with gputrail.range("step"), gputrail.range("forward"):
        nested()
    gputrail.end_capture()
    assert recording.sql(
        """select s.name, p.name, s.path, s.step,
                  s.capture_id = p.capture_id, s.trace_id = p.trace_id,
                  s.start_ns >= p.start_ns and s.duration_ns <= p.duration_ns
           from spans s join spans p on s.parent_span_id = p.span_id
           where s.kind = 'compile' order by s.span_id"""
    ) == [
        (name, parent, "step/forward", step, True, True, True)
        for name, parent, step in [
            ("torch.compile: outer", "forward", 7),
            ("torch.compile.backend", "torch.compile: outer", 7),
            ("triton: inner", "torch.compile.backend", 8),
            ("triton.parse", "triton: inner", 8),
        ]
    ]


def test_outside_any_range_a_compile_is_one_trace(recording):
    nested(), nested()
    assert recording.sql("select count(*) from spans group by trace_id") == [(4,), (4,)]


def test_nested_time_counts_once_everywhere(recording):
    with gputrail.range("forward"):
        nested()
    whole = recording.one("select duration_ns from spans where name = 'torch.compile: outer'")
    assert recording.one("select sum(self_ns) from spans where kind = 'compile'") == whole
    assert recording.one("select sum(compile_ns) from jit_traces") == whole
    [(path, total, own)] = recording.sql("select path, total_time_ns, self_time_ns from path_tree")
    assert (path, own) == ("forward", total)
    assert recording.cli("export", "folded").stdout.split()[::2] == ["forward"]


def test_an_export_nests_them_and_reads_back(recording):
    with gputrail.range("forward"):
        nested()
    gputrail.flush()
    recording.cli("export", "perfetto", "-o", "trace.json")
    events = json.loads((recording.folder / "trace.json").read_text())["traceEvents"]
    assert len({event["tid"] for event in events if event["ph"] == "X"}) == 1
    recording.cli("import", "trace.json", "--service", "again")
    rows = "select compiler, shared, native, execution from jit_traces where service = ? order by 1"
    assert len(recording.stored(rows, "test")) == 2
    assert recording.stored(rows, "again") == recording.stored(rows, "test")


def test_the_view_agrees_with_the_model_whatever_the_reasons(recording):
    many = [f"reason_{number:02}_{'x' * 60}" for number in range(40)]
    with pytest.raises(KeyError), gputrail.trace_jit("numba") as trace:  # noqa: PT012
        report(
            function="é\udc80" * 500, region_declines=many, signature="s" * 9000, detail="d" * 9000
        )
        report(error=type("Zebra", (Exception,), {})("a, b=c]"), region_successes=2)
        report(error=ValueError(), fallback="object_mode", recompile_reason="again")
        report(is_function=False, region_declines=["zebra"])
        report("jax", error=ValueError())
        thread = threading.Thread(target=report)
        thread.start(), thread.join()
        trace.outcome.output = "42"
        raise KeyError("stop")
    assert agreed_trace(recording, trace.model_dump()) == trace
    assert (trace.function_attempts, trace.function_successes) == (4, 2)
    assert (trace.region_attempts, trace.region_successes) == (43, 2)
    loops = ",".join(f"{reason}=1" for reason in many[:8])
    assert (
        trace.declines
        == f"functions[value_error=1,zebra=1]; loops[{loops},zebra=1,unclassified=32]"
    )
    assert [d.reason for d in trace.shared.declines if d.unit == "function"] == ["zebra"]
    assert (trace.execution, trace.outcome.error) == ("functions deopts=1", "KeyError: 'stop'")
    schema = json.loads((ROOT / "schemas/json/JitBackendOptimizationTrace.json").read_text())
    jsonschema.validate(json.loads(trace.model_dump_json()), schema)


def test_a_trace_needs_no_recording_and_holds_only_its_block():
    report()
    with gputrail.trace_jit("numba") as outer:
        report()
        with gputrail.trace_jit("numba") as inner:
            report()
    report()
    assert (outer.function_attempts, inner.function_attempts) == (2, 1)
    with pytest.raises(gputrail.GputrailError, match="none of the compilers"):
        gputrail.trace_jit("gcc").__enter__()


def test_compiles_on_two_threads_at_once_stall_a_step_once(recording):
    gputrail.step(1)
    now_ns = time.monotonic_ns()
    for start, end in [(0, 4), (1, 2), (3, 6), (8, 9)]:
        Compile("jax", "f", start_ns=now_ns + start * 10**9).end(end_ns=now_ns + end * 10**9)
    assert recording.one("select round(stalled_ns / 1e9, 2), compiles from jit_steps") == (7, 4)


def test_a_child_forked_in_a_compile_and_a_killed_process_keep_their_own(workspace):
    workspace.python(
        """
        from gputrail.producers.frameworks.jit.compiles import Compile
        gputrail.start()
        outer = Compile("numba", "parent")
        if os.fork() == 0:
            Compile("numba", "child").end()
            os.kill(os.getpid(), signal.SIGKILL)
        os.wait(), Compile("numba", "inner").end(), outer.end()
        """
    )
    assert workspace.sql(
        "select name, parent_span_id is null, count(*) over (partition by span_id) "
        "from spans order by 1"
    ) == [("numba: child", True, 1), ("numba: inner", False, 1), ("numba: parent", True, 1)]


def test_the_report(recording):
    gputrail.step(3)
    with gputrail.range("forward"):
        report(function="=evil\x07()", recompile_reason="new_argument_types")
    report("jax", "g", error=TypeError("untraceable"))
    gputrail.flush()
    text = recording.cli("jit").stdout
    for expected in (
        "Stalled steps",
        r"=evil\x07()",
        "new_argument_types",
        "untraceable",
        "0 of 1",
    ):
        assert expected in text
    traces = recording.cli_json("jit")
    assert {row["compiler"]: row["declines"] for row in traces} == {
        "numba": "",
        "jax": "functions[type_error=1]",
    }
    assert gputrail.JitBackendOptimizationTrace(**traces[0]).function_attempts == 1
    rows = csv.DictReader(
        io.StringIO(recording.cli("jit", "--show=reasons", "--format=csv").stdout)
    )
    assert {(row["function"], row["steps"]) for row in rows} == {
        ("'=evil\x07()", "[3]"),
        ("g", "[3]"),
    }
    done = recording.cli("jit", "--service", "it's other", "--until", "1h", "--rank", 0)
    assert (done.stdout, "no compile matches" in done.stderr) == ("", True)


def test_a_compile_that_finds_no_room_is_counted(workspace):
    workspace.python(
        """
        import glob
        from gputrail.producers.frameworks.jit.compiles import Compile
        gputrail.start(), gputrail.flush()
        folder = os.path.dirname(glob.glob(os.environ["GPUTRAIL_SPOOL"] + "/*/lock")[0])
        for number in range(3, 9): os.mkfifo(f"{folder}/{number:012}.tmp")  # to hang the drain
        while gputrail.flush(0.5): gputrail.mark("next batch")
        for _ in range(10_000): Compile("numba", "f" * 150).end()
        os.kill(os.getpid(), signal.SIGKILL)
        """,
        expect=-9,
        GPUTRAIL_RING_BYTES="1MB",
    )
    for pipe in workspace.spool.glob("*/*.tmp"):
        pipe.unlink()
    lost = workspace.one("select sum(events) from losses")
    assert 0 < lost == 10_000 - workspace.one("select count(*) from jit_compiles")
    assert "compiles may be missing. Lost: " in workspace.cli("jit").stderr


def test_the_event_budget_folds_no_compile(workspace):
    workspace.python(
        """
        from gputrail.producers.frameworks.jit.compiles import Compile
        gputrail.start()
        for _ in range(500):
            with gputrail.range("forward"): Compile("numba", "f").end()
        """,
        GPUTRAIL_EVENT_BUDGET="10",
    )
    assert workspace.one("select count(*) from spans where kind = 'range'") < 500
    assert workspace.sql("select path, count(*) from jit_compiles group by 1") == [("forward", 500)]
