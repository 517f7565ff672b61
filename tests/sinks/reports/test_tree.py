"""`top --tree`, and the view path_tree."""

import pytest

from gputrail.schemas.errors import QueryError
from tests.support import otlp
from tests.support.nvidia import on_stand_ins

TREE = """select path, parent_path, depth, name, execution_count, gpu_time_ns, gpu_self_time_ns
          from path_tree order by path"""


def test_gpu_time_counts_in_its_range_and_each_above_it(workspace, command):
    workspace.python(
        r"""
        from tests.support.cuda import gpu
        gputrail.start(), gpu.initialise()
        gpu.launch(duration_ns=1)
        gpu.report(999_999, duration_ns=2)
        gputrail.push_range("never ends")
        for _ in range(2):
            with gputrail.range("a/b"):
                gpu.launch(duration_ns=10)
                with gputrail.range("c\\"), gputrail.range("=d"):
                    gpu.launch(kind=gpu.COPY, duration_ns=100)
        with gputrail.range("a"), gputrail.range("b"):
            pass
        """,
        **on_stand_ins(),
    )
    assert workspace.sql(TREE) == [
        ("", None, 0, None, None, 1, 1),
        ("never ends", None, 1, "never ends", None, 220, 0),
        ("never ends/a", "never ends", 2, "a", 1, 0, 0),
        ("never ends/a/b", "never ends/a", 3, "b", 1, 0, 0),
        (r"never ends/a\/b", "never ends", 2, "a/b", 2, 220, 20),
        (r"never ends/a\/b/c\\", r"never ends/a\/b", 3, "c\\", 2, 200, 0),
        (r"never ends/a\/b/c\\/=d", r"never ends/a\/b/c\\", 4, "=d", 2, 200, 200),
        (None, None, 0, None, None, 2, 2),
    ]
    done = command("top", "--tree", "--by", "gpu")
    head, _, *lines = done.out.splitlines()
    assert [line[head.index("path") :] for line in lines] == [
        "never ends",
        "  a/b",
        "    c\\",
        "      =d",
        "  a",
        "    b",
        "(GPU work with no launch)",
        "(outside any range)",
    ]
    assert ("no count" in done.err, "1 range(s) never ended" in done.err) == (True, True)


@pytest.fixture
def forest(workspace):
    def place(path, ns):
        return otlp.span(path.rpartition("/")[2], ns, kind="range", path=path)

    times = {"a": 90, "a/x": 20, "a/y": 60, "a/y/z": 50, "b": 30, "gone/c": 40}
    workspace.send(
        otlp.message([place(*pair) for pair in times.items()], {"gputrail.rank": 0}),
        otlp.message(
            [place("d", 1), otlp.span("k", 70, kind="kernel", path="d")], {"gputrail.rank": 1}
        ),
    )
    return workspace


def test_pruning_keeps_the_heaviest_paths_with_their_parents(forest, command):
    def paths(*flags):
        return " ".join(row["path"] for row in command.json("top", "--tree", *flags))

    assert paths() == "a a/y a/y/z a/x d gone gone/c b"
    assert paths("-n", 3) == "a a/y d"
    assert paths("--depth", 1, "--rank", 0) == "a gone b"


def test_odd_paths_and_a_deep_one_each_have_a_place(workspace, command):
    deep = "/".join(["f"] * 300)
    paths = ["/a//b", "x\\", "x\ny/z", deep]
    workspace.send(otlp.message([otlp.span("k", 1, kind="kernel", path=path) for path in paths]))
    rows = command.json("top", "--tree", "-n", 1000)
    assert len(rows) == workspace.one("select count(*) from path_tree")
    assert sorted(row["path"] for row in rows if row["gpu_self_time_ns"]) == sorted(paths)
    assert {row["gpu_time_ns"] for row in rows} == {1}


def test_gpu_time_is_unknown_where_none_was_recorded(forest):
    assert forest.sql("select distinct gpu_time_ns from path_tree_where(rank := 0)") == [(None,)]


def test_top_takes_a_rank_and_an_empty_tree_says_so(forest, command):
    assert [row["name"] for row in command.json("top", "--rank", 1)] == ["k", "d"]
    done = command("top", "--tree", "--service", "x'--", "--format", "json")
    assert (done.out, "no range or GPU work matches" in done.err) == ("[]\n", True)


@pytest.mark.parametrize("flags", ["--by gpu", "--tree --by p99", "--tree --kind range"])
def test_flags_that_do_not_fit_the_tree_are_refused(command, flags):
    with pytest.raises(QueryError, match="tree"):
        command("top", *flags.split())
