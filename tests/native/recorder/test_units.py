"""Runs the C++ unit tests in this folder against the installed library."""

import subprocess
from pathlib import Path

from gputrail.schemas import native
from tests import ROOT
from tests.native.build import build


def assert_all_passed(output):
    sources = Path(__file__).parent.glob("*_test.cpp")
    count = sum(source.read_text().count("\nTEST_F(") for source in sources)
    assert f"[  PASSED  ] {count} tests." in output, output


def test_the_recorders_classes():
    config = f"-Dgputrail_DIR={native.PREFIX}/lib/cmake/gputrail"
    folder = build(ROOT / "tests/native", "unit-tests", config)
    done = subprocess.run(
        [folder / "unit_tests", "--gtest_brief=1"], capture_output=True, text=True
    )
    assert_all_passed(done.stdout + done.stderr)
