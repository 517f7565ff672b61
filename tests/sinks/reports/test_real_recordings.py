"""The reports on real traces, against figures that were worked out elsewhere."""

import csv
import gzip
import json

import pytest

from tests.support.traces import REAL, import_traces

pytestmark = pytest.mark.real_traces

# Span, busy, compute, communication and exposed communication.
EXACT = {
    "a100-alexnet-sync": (12920244000, 66141000, 10638000, 0, 0),
    "a100-cudagraph-nccl": (1231461000, 438424000, 211484000, 187870000, 185300000),
    "a100-ddp-nccl": (660551005, 157500014, 116046564, 46876493, 39529327),
    "h100-bert": (3907825, 309437, 307197, 0, 0),
    "multirank-rank0": (1222847000, 547656000, 210348000, 396199000, 336981000),
    "multirank-rank1": (1231186000, 580050000, 272004000, 379053000, 303520000),
    "rocm-vllm-decode": (10743181, 10717708, 10674517, 0, 0),
    "v100-resnet50-2021": (996477000, 603558000, 592066000, 0, 0),
}
PUBLISHED_AS = {
    "computation_time": "compute_ns",
    "exposed_comm_time": "exposed_comm_ns",
    "exposed_memcpy_time": "exposed_memcpy_ns",
    "busy_time": "busy_ns",
    "idle_time": "idle_ns",
    "total_time": "span_ns",
    "total_comm_time": "comm_ns",
    "total_memcpy_time": "memcpy_ns",
}


def bring_in(*names):
    failures, said = import_traces(*(REAL / "kineto" / f"{name}.json.gz" for name in names))
    assert failures == 0, said


def published(name):
    return list(csv.DictReader((REAL / "expected" / f"{name}.csv").read_text().splitlines()))


def test_timelines_are_exact_and_their_parts_add_up(workspace):
    bring_in(*EXACT)
    rows = {
        row["version"].replace("multirank", f"multirank-rank{row['rank']}"): row
        for row in workspace.cli_json("timeline")
    }
    figures = "span_ns", "busy_ns", "compute_ns", "comm_ns", "exposed_comm_ns"
    assert {name: tuple(map(row.get, figures)) for name, row in rows.items()} == EXACT
    for name in ("h100-bert", "rocm-vllm-decode"):
        for line in published(f"{name}.gpu_timeline"):
            found = rows[name][PUBLISHED_AS[line["type"]]]
            assert found == pytest.approx(float(line["time ms"]) * 1e6, abs=1000), (name, line)

    def totals(figure, view):
        query = f"select process, sum({figure}) as ns from {view} group by 1 having ns > 0"
        return dict(workspace.stored(query))

    idle = {row["process"]: row["idle_ns"] for row in rows.values()}
    assert totals("idle_late_ns + idle_waiting_ns + idle_other_ns", "gpu_steps") == idle
    assert totals("late_ns", "gpu_late_ranges") == totals("idle_late_ns", "gpu_timeline")


def test_the_tree_has_the_published_kernel_time_of_each_operator(workspace):
    bring_in("h100-bert")
    found = workspace.stored(
        """select name, sum(gpu_self_time_ns), sum(gpu_time_ns) from path_tree
           where gpu_self_time_ns > 0 group by name"""
    )
    columns = "total_direct_kernel_time_sum", "total_subtree_kernel_time_sum"
    assert {name: times for name, *times in found} == {
        line["name"]: pytest.approx([float(line[column]) * 1000 for column in columns], abs=1000)
        for line in published("h100-bert.ops_summary")
    }


def test_memory_follows_the_traces_own_totals_and_finds_no_leak(workspace):
    bring_in("h100-bert", "v100-resnet50-2021")
    with gzip.open(REAL / "kineto" / "h100-bert.json.gz") as file:
        changes = [e for e in json.load(file)["traceEvents"] if e.get("name") == "[memory]"]
    changes.sort(key=lambda event: event["ts"])
    totals = [e["args"]["Total Allocated"] for e in changes if e["args"]["Device Type"] == 1]
    assert workspace.stored(
        """select live_bytes, peak_bytes, basis from memory_usage_where(version := 'h100-bert')
           where device = 0"""
    ) == [(totals[-1], max(totals), "gauge")]
    assert workspace.stored("from memory_growth") == []
