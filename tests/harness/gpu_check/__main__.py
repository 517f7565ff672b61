"""`make gpu-check`: gputrail on a real GPU, beside torch.profiler.

It needs Python with PyTorch and CuPy, CMake, a C++ compiler and NVIDIA's headers, and no network.
Three checks also need JAX, Numba and nvcc.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
import traceback
from pathlib import Path

from tests import ROOT

SECONDS = 460  # and then it reports, whatever is left


def build(folder):
    """Build the core, and return the folder that holds the package."""
    site, tools = folder / "site", {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    shutil.rmtree(site, ignore_errors=True)
    shutil.copytree(ROOT / "src/gputrail", site / "gputrail")
    options = ["-DCMAKE_BUILD_TYPE=Release", f"-DPython_EXECUTABLE={sys.executable}"]
    for arguments in (
        ["-S", ROOT, "-B", folder / "cmake", *options],
        ["--build", folder / "cmake", "--parallel", str(len(os.sched_getaffinity(0)))],
        ["--install", folder / "cmake", "--prefix", site],
    ):
        subprocess.run(
            ["cmake", *arguments], check=True, env=os.environ | tools, stdout=subprocess.DEVNULL
        )
    return site


def main():
    deadline = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument(
        "--folder", type=Path, default=ROOT / "build/gpu-check", help="for the build and the spool"
    )
    parser.add_argument("only", nargs="*", help="run the checks whose names hold one of these")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    try:
        site = build(folder)
    except (OSError, subprocess.CalledProcessError) as error:
        return f"the build failed: {error}"
    sys.path.insert(0, str(site))
    from tests.harness.gpu_check import captured, checks, hazards, runs

    runner = runs.Runner(site, folder, deadline)
    try:
        print(runner.run("describe", "plain").answer["machine"], flush=True)
    except runs.Failed as failure:
        return f"the core is built, but this needs a GPU with PyTorch and CuPy: {failure}"

    chosen = {
        name: check
        for name, check in (
            {"captured": captured.captured} | hazards.CHECKS | checks.CHECKS
        ).items()
        if not arguments.only or any(word in name for word in arguments.only)
    }
    failures = 0
    for name, check in chosen.items():
        findings = []
        try:
            findings.extend(check(runner))  # those before an error are kept
        except runs.Failed as failure:
            findings.append((False, str(failure)))
        except Exception:
            findings.append((False, traceback.format_exc()))
        for held, text in findings:
            print(f"{'ok  ' if held else 'FAIL'}  {name}: {text}", flush=True)
            failures += not held
    print(
        f"{failures} failed. To query the recordings elsewhere: gputrail top --spool {runner.spool}"
    )
    return int(failures != 0 or not chosen)


if __name__ == "__main__":
    sys.exit(main())
