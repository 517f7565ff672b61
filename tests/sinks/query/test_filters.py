"""A report, an export and the page select the same rows."""

import json

import duckdb
import pytest

import gputrail
from gputrail.schemas.models.reports import Selection
from gputrail.sinks.query import filters
from gputrail.sinks.web.page.scope import Scope, fetch
from tests.support import otlp

AWKWARD = "v1\0it's {a} $b \\ -- \n' \u00a0"
VERSIONS = {"unset": None, "blank": "", "plain": "v1", "awkward": AWKWARD}
CHOSEN = Selection(version="v1", until_ns=otlp.EPOCH_NS + 1)


@pytest.fixture
def versions(workspace):
    """Stores a range for each of VERSIONS, named by its key."""
    for name, version in VERSIONS.items():
        resource = {} if version is None else {"service.version": version}
        workspace.send(otlp.message([otlp.span(name, kind="range", path=name)], resource))
    workspace.send(
        otlp.message(
            [otlp.span("later", start_ns=2 * otlp.EPOCH_NS, kind="range")],
            {"service.version": "v2"},
        )
    )
    workspace.deliver()
    with gputrail.Store(workspace.store) as store:
        yield store


def test_reports_exports_and_the_page_agree_on_a_label(versions, command, tmp_path):
    cases = {"": {"unset", "blank"}, "v1": {"plain"}, AWKWARD: {"awkward"}}
    for version, names in cases.items():
        flag = f"--version={version}"
        assert {row["name"] for row in command.json("top", flag)} == names
        assert {row["name"] for row in command.json("top", "--tree", flag)} == names
        assert len(command.json("runs", flag)) == len(names)
        assert {name for _, name in versions.node_stats(version=version)} == names

        stacks = command("export", "folded", flag).out.splitlines()
        assert {stack.split()[0].split(";")[-1] for stack in stacks} == names
        command("export", "otlp", flag, "-o", tmp_path / "spans")
        assert {span.name for span in otlp.spans_of((tmp_path / "spans").read_bytes())} == names

        scope = Scope(None, version, 0, 2**62)
        rows = fetch(versions, f"SELECT name FROM _spans WHERE {scope.where('start_ns')}")
        assert {name for (name,) in rows} == names


def test_a_side_of_a_diff_cannot_be_empty(versions, command):
    with pytest.raises(gputrail.GputrailError, match="a side is empty"):
        command("diff", "", "v1")


@pytest.mark.parametrize(
    "rows",
    [
        f"_spans WHERE {filters.labelled(CHOSEN)} AND {filters.in_time(CHOSEN, 'start_ns')}",
        filters.view_where("path_tree", CHOSEN),
    ],
)
def test_labels_and_times_reach_the_parquet_reader(versions, rows):
    [(_, plan)] = versions.sql(f"EXPLAIN (FORMAT json) FROM {rows}").fetchall()
    waiting, pushed = json.loads(plan), []
    while waiting:
        waiting += (node := waiting.pop())["children"]
        if "PARQUET" in node["name"]:
            pushed.append(str(node["extra_info"].get("Filters")))
    assert any("= 'v1'" in tests and f"< {CHOSEN.until_ns}" in tests for tests in pushed), pushed


@pytest.mark.parametrize("value", [None, 0, -(2**63), 2**63 - 1, "", AWKWARD, "\0", "a\0'\0"])
def test_a_literal_reads_back_as_its_value(value):
    assert duckdb.sql(f"SELECT {filters.literal(value)}").fetchall() == [(value,)]
