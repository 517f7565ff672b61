"""Builds the C++ test programs under build/, where they are kept for the next run."""

import os
import subprocess
import sys
from pathlib import Path

from tests import ROOT
from tests.support.missing import missing


def build(source, name, *options, targets=()):
    """Configure and build the CMake project in `source`, and return its build folder."""
    has_gtest = ["c++", "-E", "-x", "c++", "-include", "gtest/internal/custom/gtest.h", os.devnull]
    if subprocess.run(has_gtest, capture_output=True).returncode != 0:
        missing("the C++ tests need GoogleTest: apt install libgtest-dev")
    folder = ROOT / "build" / name
    tools = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for arguments in (
        ["-S", source, "-B", folder, "-GNinja", *options],
        ["--build", folder, *(f"--target={target}" for target in targets)],
    ):
        subprocess.run(["cmake", *arguments], env=tools, check=True)
    return folder
