"""From a bare interpreter to recording, beside importing OpenTelemetry's SDK."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Row

ROUNDS = 21
_OURS = "import gputrail; assert gputrail.start()"
_PEER = "import opentelemetry.sdk.trace"


def run(folder: Path) -> list[Row]:
    folder.mkdir()
    variables = os.environ | {"GPUTRAIL_SPOOL": str(folder / "spool")}
    # Both sides have their bytecode, as they do once pip has installed them.
    variables |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}

    def milliseconds(code: str) -> float:
        timed = f"from time import perf_counter as now; at = now(); {code}; print(now() - at)"
        return 1000 * float(subprocess.check_output([sys.executable, "-c", timed], env=variables))

    tries = [(milliseconds(_OURS), milliseconds(_PEER)) for _ in range(ROUNDS + 1)][1:]
    ours, peer = map(statistics.median, zip(*tries, strict=True))
    return [Row.cheaper("import gputrail and start()", ours, _PEER, peer, 3, "ms")]
