import re

import pytest

from gputrail.schemas.errors import ExportError
from tests.sinks.exports.samples import event, store_events
from tests.support.traces import REAL, import_traces
from tests.support.viewers import go_pprof

ON_GPU = "kind in ('kernel', 'memcpy', 'memset')"
TOTALS = {
    "host_time": "select sum(self_time_ns) from node_stats where kind = 'range'",
    "gpu_time": f"select sum(total_time_ns) from node_stats where {ON_GPU}",
    "host_count": "select sum(execution_count) from node_stats where kind = 'range'",
    "gpu_count": f"select sum(execution_count) from node_stats where {ON_GPU}",
    "allocated": "select sum(bytes) from allocations where allocator is null",
}


@pytest.fixture
def known(workspace):
    store_events(
        workspace,
        event("a/b", 0, 100, path=r"a\/b", self_ns=70, bytes=8, step=1),
        event("inner", 10, 30, path=r"a\/b/inner", bytes=8, step=1),
        event("a/b", 20 * 10**9, 5, path=r"a\/b", step=2),
        event("never ended", 0, 1000, unfinished=True, step=1),
        event("cudaLaunchKernel", 11, 2, kind="runtime", path=r"a\/b/inner", step=1),
        event("void k<int>(int)", 12, 40, kind="kernel", path=r"a\/b/inner", step=1),
        event("inner", 12, 41, kind="gpu_range", path=r"a\/b/inner", step=1),
        event("Memset", 60, 3, kind="memset", path=""),
        event("early", 70, 2, kind="kernel"),
        event("array", 15, kind="alloc", path=r"a\/b/inner", bytes=8, step=1),
        event("Device", 14, kind="alloc", path=r"a\/b/inner", bytes=2048, allocator="driver"),
    )
    return workspace


@pytest.mark.parametrize(
    ("flags", "lines"),
    [
        ("", ["a/b 75", "a/b;inner 30"]),
        ("--by host_count", ["a/b 2", "a/b;inner 1"]),
        ("--by allocated", ["a/b;inner;array 8"]),
        (
            "--by gpu_time",
            [
                "(launch not seen);early 2",
                "(outside any range);Memset 3",
                "a/b;inner;void k<int>(int) 40",
            ],
        ),
        ("--steps 1", ["a/b 70", "a/b;inner 30"]),
        ("--since 2027-01-15T08:00:29Z", ["a/b 5"]),
    ],
)
def test_folded_gives_each_stack_its_own_part(known, command, flags, lines):
    printed = command("export", "folded", *flags.split())
    assert printed.out.splitlines() == lines
    assert ("1 range(s) never ended" in printed.err) == ("--since" not in flags)


def test_a_name_stays_one_frame_and_is_not_taken_for_a_count(workspace, command):
    names = ["a;b", "line\r\nbreak\u2028", "layer 3", "# note", "", "a:b"]
    store_events(workspace, *(event(name, 0, 10) for name in names))
    lines = ["#_note 10", "(unnamed) 10", "a:b 20", "layer_3 10", "line break 10"]
    assert command("export", "folded").out.splitlines() == lines


def test_versions_are_not_added_together(workspace, command):
    for version in ("v1", "v2"):
        store_events(workspace, event("step", 0, 10), service_version=version)
    assert command("export", "folded").out == "other v1;step 10\nother v2;step 10\n"
    assert command("export", "folded", "--version", "v2").out == "step 10\n"
    with pytest.raises(ExportError, match="no GPU work matches"):
        command("export", "folded", "--by", "gpu_time")


def pprof_table(file, measure, *flags):
    """Each function's own value, and its value with all below it."""
    unit = "ns" if "time" in measure else "B" if measure == "allocated" else "minimum"
    shown = ["-top", "-nodefraction=0", f"-sample_index={measure}", f"-unit={unit}"]
    rows = re.findall(
        r"(?m)^ *(\d+)\w* +\S+% +\S+% +(\d+)\w* +\S+%  (.*)", go_pprof(*shown, *flags, file)
    )
    return {name: (int(own), int(with_below)) for own, with_below, name in rows}


def assert_totals_are_sqls(workspace, export):
    file = export("pprof", "profile.pb.gz")
    for measure, query in TOTALS.items():
        [(total,)] = workspace.stored(query)
        assert sum(own for own, _ in pprof_table(file, measure).values()) == (total or 0)
    return file


@pytest.mark.heavy
def test_pprof_itself_shows_the_known_answers(known, export):
    file = export("pprof", "profile.pb.gz")
    assert pprof_table(file, "host_time") == {"a/b": (75, 105), "inner": (30, 30)}
    assert pprof_table(file, "gpu_time")["void k<int>(int)"] == (40, 40)
    assert pprof_table(file, "allocated") == {"array": (8, 8), "inner": (0, 8), "a/b": (0, 8)}
    assert "Type: gpu_time" in go_pprof("-top", file)
    assert "1 range(s) never ended" in go_pprof("-comments", file)


@pytest.mark.heavy
def test_pprofs_totals_are_sqls_and_ranks_are_tags(workspace, gpu_job, export):
    workspace.cli("demo", "--steps", 20)
    file = assert_totals_are_sqls(workspace, export)
    assert pprof_table(file, "gpu_count", "-tagfocus=rank=^1$")["node"] == (6, 6)


@pytest.mark.real_traces
@pytest.mark.heavy
def test_pprofs_totals_are_sqls_for_real_traces(workspace, export):
    import_traces(REAL / "kineto" / "a100-ddp-nccl.json.gz", REAL / "nsys")
    assert_totals_are_sqls(workspace, export)
