"""The public C header, its C++ guard and its CMake package."""

import sys
from pathlib import Path

from tests import ROOT
from tests.support import nvidia


def test_the_example_builds_with_cmake_and_records(workspace):
    prefix = workspace.cli("--prefix").stdout.strip()
    cmake = Path(sys.executable).with_name("cmake")
    strict = "-DCMAKE_CXX_FLAGS=-std=c++11 -Wall -Wextra -Wpedantic -Werror"
    workspace.run(
        [
            cmake,
            "-S",
            ROOT / "examples/cpp",
            "-B",
            "out",
            f"-Dgputrail_ROOT={prefix}",
            strict,
        ]
    )
    workspace.run([cmake, "--build", "out"])
    assert "degrees" in workspace.run(["out/heat"]).stdout
    assert workspace.sql(
        """select service, version, path, execution_count, memory_allocated from node_windows
           order by path"""
    )[0] == ("heat", "v1", "simulate", 1, 80_000)
    assert workspace.stored("select count(distinct step) from spans where name = 'diffuse'") == [
        (500,)
    ]


def test_each_function_from_c_under_run_and_as_a_no_op_outside_it(workspace, tmp_path):
    source = Path(__file__).with_name("uses_header.c")
    program = nvidia.compile_program(
        source, tmp_path / "solve", "-Wpedantic", *nvidia.WITH_GPUTRAIL
    )
    assert workspace.run([program]).stdout == "0 0 0 0 0\n"
    assert not workspace.spool.exists()

    assert workspace.cli("run", "--", program).stdout == "1 41 42 1 0\n"
    assert workspace.sql("select kind, name, path, bytes, device from spans order by span_id") == [
        ("range", "pushed", "pushed", 100, None),
        ("range", "interned", "pushed/interned", 100, None),
        ("marker", "(unnamed)", "pushed/interned", None, None),
        ("message", "not UTF-8: \ufffd", "pushed/interned", None, None),
        ("alloc", "buffer", "pushed/interned", 100, 1),
        ("free", "buffer", "pushed/interned", 100, 1),
        ("range", "no GPU", "pushed/no GPU", 0, None),
    ]
    assert workspace.stored("select distinct service, thread_name, step from spans") == [
        ("solve", "solver", 42)
    ]
    assert workspace.stored("select sources from processes") == [(["c", "stalls"],)]
