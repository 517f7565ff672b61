"""Real PyTorch for the CPU, from conda-forge: PyPI's brings gigabytes of CUDA with it."""

import json
import os
import signal
import subprocess
import textwrap
from pathlib import Path

from tests.support.environments import VERSION, from_conda_forge

PROGRAMS = Path(__file__).parents[1] / "producers" / "frameworks" / "programs"


def torch_python():
    folder = from_conda_forge("torch", f"python={VERSION}", "pytorch-cpu=2.13", "numpy")
    return str(folder / "bin" / "python")


class TorchServer:
    """Imports torch once, which takes seconds, and runs each program in a fork of itself."""

    def __init__(self, linked):
        self.python = torch_python()
        self.variables = {
            "PYTHONPATH": f"{linked}{os.pathsep}{PROGRAMS}",
            "OMP_NUM_THREADS": "1",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(linked / "inductor"),
        }
        self._process = None

    def run(self, script, variables):
        if self._process is None:
            self._process = subprocess.Popen(
                [self.python, PROGRAMS / "fork_server.py"],
                env=os.environ | self.variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        try:
            request = [script, os.environ | self.variables | variables]
            print(json.dumps(request), file=self._process.stdin, flush=True)
            code = int(self._process.stdout.readline())
        except BaseException:  # a timeout, after which its answers would be out of turn
            self.stop()
            raise
        out, err = (Path(f"{script}.{name}").read_text() for name in ("out", "err"))
        return subprocess.CompletedProcess(script, code, out, err)

    def stop(self):
        if self._process is not None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
            self._process = None


class Torch:
    """Runs programs that use torch, and record into a workspace."""

    def __init__(self, server, workspace):
        self._server, self._workspace = server, workspace

    def run(self, source, warning=None, **variables):
        """Recording is on, and all of programs/network.py is imported."""
        start = "from network import *\ngputrail.start()\n"
        done = self._server.run(self._workspace.script(start + textwrap.dedent(source)), variables)
        assert done.returncode == 0, done.stderr
        said = [line for line in done.stderr.splitlines() if line.startswith("gputrail:")]
        assert [warning in line for line in said] == [True] if warning else not said, done.stderr
        return done

    def run_fresh(self, script, before=(), **variables):
        """In a process that has imported nothing."""
        command = [*before, self._server.python, script]
        return self._workspace.run(command, **self._server.variables | variables)
