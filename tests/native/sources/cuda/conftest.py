import sys
import textwrap

import pytest

from tests.support.nvidia import on_stand_ins


@pytest.fixture
def on_gpu(workspace):
    """Runs Python on the stand-ins. Unless `started` is off, it records and CUDA is initialised."""

    def run(source, cuda=13, started=True, under_run=False, expect=0, **variables):
        opening = (
            "from tests.support.cuda import gpu\n"
            + "gputrail.start()\ngpu.initialise()\n" * started
        )
        command = [sys.executable, workspace.script(opening + textwrap.dedent(source))]
        if under_run:
            command = [sys.executable, "-m", "gputrail", "run", "--", *command]
        return workspace.run(command, expect, **on_stand_ins(cuda) | variables)

    return run
