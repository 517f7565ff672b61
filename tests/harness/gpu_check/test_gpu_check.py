"""As much of `make gpu-check` as can run with no GPU, so that it is ready when there is one."""

import os
import time

import pytest

from tests import ROOT
from tests.harness.gpu_check import captured, checks, runs
from tests.support import nvidia
from tests.support.environments import link_gputrail
from tests.support.torch_env import torch_python


def test_it_reads_a_spool_and_its_comparisons_can_fail(workspace):
    workspace.python(
        """
        from tests.support.cuda import gpu
        gputrail.start(), gpu.initialise(), gpu.cupti.drop(2)
        stream = gpu.Stream()
        with gputrail.range("measured"), gputrail.range("work", stream=stream):
            gpu.launch("a"), gpu.launch("a"), gpu.launch("b", duration_ns=3000), stream.run(10**6)
        gpu.launch("outside"), time.sleep(0.1)
        """,
        **nvidia.on_stand_ins(),
    )
    (folder,) = workspace.spool.glob("*/")
    run = runs.Run({}, *runs.read_process(folder))
    off = run.sources_off.keys() - {"nvml"}  # its first reading may be still to come
    assert run.events == len(run.spans)
    assert (run.lost, off) == ({"gpu_dropped": 2}, {"cache_misses", "nvtx"})

    def verdicts(*profiled):
        return [held for held, _ in checks.same_kernels(checks.within(run, "measured"), profiled)]

    assert verdicts(("a", 1000), ("a", 1000), ("b", 3100)) == [True, True]
    assert verdicts(("a", 2000), ("b", 3000)) == [False, True]
    assert verdicts(("a", 1000), ("a", 1000), ("b", 4000)) == [True, False]
    assert [held for held, _ in checks.same_kernels([], [])] == [False, False]
    assert [held for held, _ in checks.stream_times(run)] == [True]


@pytest.mark.heavy
def test_on_the_cpu_its_workloads_run_and_its_checks_fail(workspace, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(runs.sys, "executable", torch_python())
    (tmp_path / "site").mkdir()
    runner = runs.Runner(link_gputrail(tmp_path / "site"), tmp_path, time.monotonic() + 240)
    findings = list(checks.CHECKS["torch_eager"](runner))
    assert [text for held, text in findings if held] == ["lost: nothing"]
    assert [held for held, _ in checks.profiler_before_us(runner)] == [False, False]
    held = [text.split(" ", 1)[1][:9] for held, text in captured.captured(runner) if held]
    assert held[:2] == ["nothing", "allocated"]
    os.environ.update(GPUTRAIL_SPOOL=str(workspace.spool), GPUTRAIL_STORE=str(workspace.store))
    assert workspace.sql(
        """select version, count(*) from spans where path like '%/backward'
           and service != 'captured' group by 1 order by 1"""
    ) == [("profiler-first", 43), ("recorded", 24)]


@pytest.mark.heavy
def test_it_builds_with_no_pip_and_none_of_the_dependencies_and_says_what_it_lacks(workspace):
    headers = workspace.folder / "packages"
    headers.mkdir()
    (headers / "nvidia").symlink_to(nvidia.PACKAGES)
    make = ["make", "-C", ROOT, "gpu-check", f"PYTHON={torch_python()}"]
    cmake = os.pathsep.join([os.path.dirname(runs.sys.executable), os.environ["PATH"]])
    variables = {"PYTHONPATH": str(headers), "PATH": cmake}
    done = workspace.run([*make, f"ARGS=--folder {workspace.folder}"], expect=2, **variables)
    assert "the core is built, but this needs a GPU" in done.stderr
    assert "No module named 'cupy'" in done.stderr
