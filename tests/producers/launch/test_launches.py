"""Real processes under each launcher, and each way in which they can end."""

import json
import os
import signal
import socket
import sys

import pytest

import gputrail
from tests.support.environments import from_conda_forge, link_gputrail
from tests.support.torch_env import torch_python
from tests.support.workspace import GPUTRAIL, wait_until

WORK = "gputrail.start()\ngputrail.step()\nwith gputrail.range('work'): pass\n"
RUN = [*GPUTRAIL, "run", "--"]


def runs(workspace, columns):
    return workspace.sql(f"select {columns} from runs order by started_ns")


def test_an_empty_store_has_no_runs(workspace):
    workspace.deliver()
    done = workspace.cli("runs", "--format", "json")
    assert json.loads(done.stdout) == []
    assert "no run matches" in done.stderr


@pytest.mark.parametrize(
    "before", [[], pytest.param(RUN, marks=pytest.mark.heavy)], ids=["start", "run"]
)
def test_each_ending_is_told(workspace, before):
    endings = {
        "pass": (0, "stopped", "succeeded", None),
        "sys.exit(3)": (3, "failed", "failed", None),
        "raise SystemExit('no')": (1, "failed", "failed", None),
        "raise KeyError('a secret')": (1, "failed", "failed", "KeyError"),
        "signal.raise_signal(2)": (-2, "interrupted", "interrupted", "KeyboardInterrupt"),
    }
    for line, (code, *_) in endings.items():
        workspace.run([*before, sys.executable, workspace.script(WORK + line)], expect=code)
    assert workspace.sql(
        """select r.exit_code, ended, state, r.exception
           from runs as r join processes as p using (run)
           where p.exit_code = r.exit_code order by started_ns"""
    ) == list(endings.values())
    assert workspace.stored("from _batches where resource like '%secret%'") == []


def test_an_exception_that_was_caught_is_no_failure(workspace):
    workspace.python(WORK + "import code\ncode.InteractiveInterpreter().runsource('1 / 0')")
    assert runs(workspace, "state, exception") == [("succeeded", None)]


def test_the_exception_that_was_raised_first_is_the_runs_though_its_process_ends_last(workspace):
    peer = workspace.script(WORK + "raise RuntimeError")
    lingers = "import atexit, subprocess\n"
    lingers += f"atexit.register(subprocess.run, [sys.executable, {peer!r}])\n"
    workspace.python(WORK + lingers + "raise ValueError", expect=1)
    assert runs(workspace, "processes, exception") == [(2, "ValueError")]


def test_only_run_knows_the_end_of_a_job_that_was_killed_or_stopped_recording(workspace):
    for before in ([], RUN):
        for line in ("os.kill(os.getpid(), 9)", "gputrail.stop(); sys.exit(4)"):
            workspace.run([*before, sys.executable, workspace.script(WORK + line)], expect=None)
    assert runs(workspace, "state, exit_code") == [
        ("killed", None),
        ("stopped", None),
        ("killed", -signal.SIGKILL),
        ("failed", 4),
    ]


def test_a_job_that_records_nothing_is_a_run_and_no_process(workspace):
    job = workspace.start([*GPUTRAIL, "run", "--version", "v1", "sh", "-c", "read line; exit 5"])
    assert wait_until(lambda: runs(workspace, "state")) == [("running",)]
    asked = workspace.cli("capture", "--service", "sh", "--wait", 1, expect=None)
    assert asked.returncode != 0
    job.communicate("\n")
    (run,) = workspace.cli_json("runs")
    assert (run["service"], run["version"], run["ranks"]) == ("sh", "v1", 0)
    assert (run["state"], run["exit_code"]) == ("failed", 5)
    assert workspace.stored("from processes") == workspace.stored("from captures") == []


@pytest.mark.parametrize("before", [[], RUN], ids=["start", "run"])
def test_forks_and_children_share_the_run_and_do_not_decide_its_end(workspace, before):
    child = workspace.script(WORK + "sys.exit(7)")
    parent = f"""{WORK}
import subprocess
subprocess.run([sys.executable, {child!r}], env=dict(os.environ))
if os.fork() == 0:
    gputrail.mark("forked")
    os._exit(0)
os.wait()
"""
    for _ in range(2):
        workspace.run([*before, sys.executable, workspace.script(parent)])
    assert runs(workspace, "processes, ranks, steps, state") == [(3, 1, 1, "succeeded")] * 2


def test_each_start_after_a_stop_is_a_run(workspace):
    for _ in range(2):
        gputrail.start("notebook"), gputrail.stop()
    assert runs(workspace, "state") == [("stopped",)] * 2
    assert "GPUTRAIL_LAUNCH" not in os.environ


def test_a_given_id_is_the_runs(workspace):
    for _ in range(2):
        workspace.python(WORK, GPUTRAIL_RUN_ID="nightly 7")
    assert runs(workspace, "run, processes") == [("nightly 7", 2)]


@pytest.mark.parametrize(
    ("rank", "job", "shared"),
    [
        ("SLURM_PROCID", "SLURM_STEP_ID", {"SLURM_JOB_ID": "77", "SLURM_STEP_NUM_TASKS": "2"}),
        ("RANK", "MASTER_PORT", {"MASTER_ADDR": "trainer-master-0", "WORLD_SIZE": "2"}),
    ],
    ids=["srun", "kubeflow"],
)
def test_interleaved_jobs_are_told_apart_by_their_launchers_variables(workspace, rank, job, shared):
    """Neither launcher can run here. The version says which job a process really was in."""
    script = workspace.script(WORK)
    for number, place in [("1", "0"), ("2", "1"), ("2", "0"), ("1", "1")]:
        variables = shared | {job: number, rank: place, "GPUTRAIL_VERSION": number}
        workspace.run([sys.executable, script], GPUTRAIL_SERVICE=f"part{place}", **variables)
    assert workspace.sql("select list(version) from processes group by run order by 1") == [
        (["1", "1"],),
        (["2", "2"],),
    ]


# Ranks with services of their own can only be joined by what their launcher tells them.
APART = "gputrail.start(f'part{os.getpid()}')\n" + WORK


@pytest.mark.heavy
@pytest.mark.parametrize("package", ["openmpi", "mpich"])
def test_each_mpirun_is_a_run(workspace, package):
    mpirun = [from_conda_forge(package, package) / "bin" / "mpirun", "-n", "2"]
    mpirun += ["--allow-run-as-root", "--oversubscribe"] if package == "openmpi" else []
    job = [sys.executable, workspace.script(APART)]
    for command in ([*mpirun, *job], [*mpirun, *RUN, *job], [*RUN, *mpirun, *job]):
        workspace.run(command)
    assert runs(workspace, "ranks, state") == [(2, "succeeded")] * 3


@pytest.mark.heavy
def test_torchrun_on_two_nodes_is_one_run_each_time(workspace, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [torch_python(), "-m", "torch.distributed.run", "--nnodes=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = workspace.script(APART + "if sys.argv[1] == 'fail': raise MemoryError")
    linked = str(link_gputrail(tmp_path_factory.mktemp("linked")))
    for before, ending in [([], "succeed"), (RUN, "fail")]:
        nodes = [
            workspace.start(
                [*before, *torchrun, f"--node-rank={node}", script, ending], PYTHONPATH=linked
            )
            for node in range(2)
        ]
        for node in nodes:
            node.communicate(timeout=100)
    assert runs(workspace, "ranks, state, exit_code, exception") == [
        (2, "succeeded", 0, None),
        (2, "failed", 1, "MemoryError"),
    ]
