"""The examples of docs/native.md, built as it says."""

import pytest

from tests.support import nvidia
from tests.support.manual import examples, shell

pytestmark = pytest.mark.heavy

MAIN = 'int main() { solve("x", nullptr); }'
PATHS = {"solve": 1, "solve/x": 1, "solve/x/gemm": 1}


@examples("native.md", source="#include <gputrail.h>", build="c++ solver.cpp")
def test_the_header_with_the_compilers_flags(workspace, source, build):
    (workspace.folder / "solver.cpp").write_text(source.text + MAIN)
    shell(workspace, build.text)
    workspace.cli("run", "--", "./a.out")
    assert workspace.paths() == PATHS


@examples("native.md", source="#include <gputrail.h>", package="find_package")
def test_the_header_with_cmake(workspace, source, package):
    (workspace.folder / "solver.cpp").write_text(source.text + MAIN)
    (workspace.folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(solver CXX)\n"
        "add_executable(solver solver.cpp)\n" + package.text
    )
    configure = package.text.splitlines()[0].partition("# ")[2]
    shell(workspace, f"{configure} -B out\ncmake --build out\ngputrail run -- out/solver")
    assert workspace.paths() == PATHS


@examples("native.md", command="./solver")
def test_a_program_that_knows_only_nvtx(workspace, tmp_path, command):
    (tmp_path / "solver.c").write_text(
        '#include <nvtx3/nvToolsExt.h>\nint main(void) { nvtxRangePushA("solve"); nvtxRangePop(); }'
    )
    nvidia.compile_program(tmp_path / "solver.c", tmp_path / "solver")
    shell(workspace, command.text)
    assert workspace.paths() == {"solve": 1}
