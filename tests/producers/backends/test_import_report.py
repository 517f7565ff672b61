import os

import pytest

from tests.support import nvidia
from tests.support.workspace import GPUTRAIL


@pytest.mark.heavy
def test_a_real_report_is_exported_and_imported(workspace, nsight, tmp_path):
    source = tmp_path / "program.c"
    source.write_text(
        '#include <nvtx3/nvToolsExt.h>\nint main(void) { nvtxRangePushA("outer");\n'
        '  for (int i = 0; i < 500; ++i) nvtxRangePushA("inner"), nvtxRangePop();\n'
        "  nvtxRangePop(); }"
    )
    nsight.run(*nsight.profile, nvidia.compile_program(source, tmp_path / "program"))
    [(total_ns,)] = nsight.sql("select sum(end - start) from NVTX_EVENTS where text = 'inner'")
    path = os.pathsep.join([str(nsight.profile[0].parent), os.environ["PATH"]])
    nsight.run(*GPUTRAIL, "import", "report.nsys-rep", PATH=path)
    assert workspace.paths() == {"outer": 1, "outer/inner": 500}
    assert workspace.one("select total_time_ns from node_stats where name = 'inner'") == total_ns
