"""The page's routes, against known answers."""

import random
import re
from importlib.resources import files

import pytest

import gputrail
from gputrail.schemas.models.reports import Selection
from gputrail.schemas.store.rows import RowKind
from gputrail.sinks.reports import top
from gputrail.sinks.storage.staging import Staging
from gputrail.sinks.web.page import contents, flame, nodes, timeline
from gputrail.sinks.web.page.gpu_time import gpu_time
from gputrail.sinks.web.page.memory import memory
from gputrail.sinks.web.page.scope import Scope, TimeRange
from tests.sinks.web.page import sample
from tests.sinks.web.page.sample import MARKUP, MS, S, T
from tests.support import otlp
from tests.support.server import Server
from tests.support.traces import REAL, import_traces

LONG = {"service": "long", "since": T, "until": T + 600 * S - 1}
SHORT = {"service": "short", "since": T, "until": T + 4 * MS}
STEP = {"kind": "range", "name": "step"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with sample.served(tmp_path_factory.mktemp("page"), sample.store_all) as started:
        yield started


@pytest.fixture
def ask(server):
    def get(route, **parameters):
        reply = server.get(f"/api/page/{route}", **parameters)
        assert reply.status == 200, reply.text
        return reply.json()

    return get


def by_name(rows):
    return {row["name"]: row for row in rows}


def test_each_file_that_the_page_names_is_served_and_none_is_from_elsewhere(server):
    index = server.get("/")
    assert index.headers["Content-Type"].startswith("text/html")
    waiting, seen = re.findall(r'"page/([\w.]+)"', index.text), set()
    while waiting:
        seen.add(name := waiting.pop())
        reply = server.get(f"/page/{name}")
        assert reply.status == 200, name
        assert not re.search(r"https?://(?!www.w3.org/2000/svg)|innerHTML", reply.text), name
        waiting += set(re.findall(r'from "\./(.+)"', reply.text)) - seen
    shipped = files("gputrail.sinks.web.page").joinpath("static").iterdir()
    assert seen == {file.name for file in shipped} - {"index.html"}
    assert server.get("/page/routes.py").status == 404


def test_sources_come_newest_first_by_arrival_with_exact_times(ask):
    found = ask("sources")
    assert found[0] == {"service": "", "version": "", "first": "3", "last": "29"}
    assert {"service": "short", "version": "v1", "first": str(T), "last": str(T + 4 * MS)} in found
    assert [row["version"] for row in found if row["service"] == "two"] == ["new", "old"]


def test_an_empty_label_chooses_the_data_that_has_none(ask):
    [node] = ask("overview", service="", version="", since=3, until=30)["nodes"]
    assert (node["name"], node["count"], node["total"], node["self"]) == ("early", 2, 16, None)
    assert ask("losses", service="")["lost"] == []


def test_percentiles_are_those_of_all_executions_and_not_a_mean_of_the_processes(ask):
    found = ask("overview", **LONG)
    step = by_name(found["nodes"])["step"]
    assert not found["close_up"]
    assert (step["count"], step["min"], step["max"]) == (6000, MS, 100 * MS + 59)
    assert step["total"] == 5940 * MS + 6000 * MS + sum(range(60))
    assert [step["p50"], step["p99"]] == pytest.approx([MS, MS], rel=0.02)

    charts = ask("node", **LONG, **STEP)
    assert charts["count"] == [101] * 59 + [41]
    assert charts["rate"] == pytest.approx([10.1] * 59 + [4.1])
    assert charts["p90"] == pytest.approx([MS] * 60, rel=0.02)
    assert charts["p99"] == pytest.approx([MS] * 59 + [100 * MS], rel=0.02)
    [(low, high, fast), (*_, slow)] = charts["histogram"]
    assert (low < MS <= high, fast, slow) == (True, 5940, 60)


def test_a_long_time_is_widened_to_whole_windows_and_says_so(ask):
    found = ask("overview", service="long", since=T + 15 * S, until=T + 315 * S)
    assert (found["since"], found["until"]) == (str(T - 1 + 10 * S), str(T - 1 + 320 * S))
    assert by_name(found["nodes"])["gemm"]["count"] == 31


def test_a_short_time_is_exact(ask):
    found = ask("overview", service="long", since=T + 15 * S, until=T + 16 * S)
    assert (found["close_up"], found["since"]) == (True, str(T + 15 * S))
    assert [(node["name"], node["count"]) for node in found["nodes"]] == [("step", 10)]


def test_gpu_time_is_a_sum_from_afar_and_a_union_close_up(ask):
    far = ask("overview", **LONG)["gpu"]
    assert far["shares"]["compute"] == pytest.approx([0.4] * 60)
    assert far["shares"]["communication"] == pytest.approx([0.2] * 60)

    near = ask("overview", **SHORT)["gpu"]
    steps = [b - a for a, b in zip(near["edges"], near["edges"][1:], strict=False)]
    spent = {
        sort: sum(share * ns for share, ns in zip(shares, steps, strict=True))
        for sort, shares in near["shares"].items()
    }
    assert spent == pytest.approx({"compute": MS, "communication": MS / 2, "copies": MS / 4})

    # A kernel that began before the chosen time counts for its part in it.
    inside = ask("overview", service="long", since=T + 13 * S, until=T + 15 * S)["gpu"]
    assert (inside["total"], inside["lived"]) == (S, 2 * S)


def test_busy_time_comes_with_both_of_the_times_that_it_is_a_share_of(ask):
    found = ask("overview", service="cron", since=T, until=T + 100 * S)
    figures = [found["gpu"][key] for key in ("pairs", "total", "lived", "span")]
    assert figures == [2, S, 2 * S, S]
    assert found["processes"] == 2  # and not their launcher


def test_a_long_kernel_is_spread_over_the_time_that_it_ran(ask):
    for since, busy_steps in [(0, 30), (100, 20)]:
        gpu = ask("overview", service="stuck", since=T + since * S, until=T + 589 * S)["gpu"]
        assert gpu["spread"]
        assert gpu["shares"]["compute"] == pytest.approx([1] * busy_steps + [0] * 29, abs=1e-6)


@pytest.mark.parametrize("until", [101, 590])
def test_what_began_earlier_and_still_runs_is_named(ask, until):
    def running(route, since=100, **more):
        found = ask(route, service="stuck", since=T + since * S, until=T + until * S, **more)
        return {node["name"]: node["longest"] for node in found["running"]}

    epoch, kernel = {"epoch": 600 * S - 2}, {"persistent": 300 * S}
    assert running("overview") == epoch | kernel
    assert (running("flame"), running("flame", measure="gpu")) == (epoch, kernel)
    assert running("overview", since=0) == {}


def test_memory_is_the_fullest_process_and_holds_until_it_changes_or_the_process_ends(ask):
    def lines(**scope):
        return {
            each["allocator"]: each["bytes"] for each in ask("overview", **scope)["memory"]["lines"]
        }

    assert lines(**LONG) == {
        "registered": [900] + [300] * 29 + [500] * 30,
        "torch": [70] * 60,
        "device": [8000] * 60,
    }
    near = lines(service="long", since=T + 304 * S, until=T + 306 * S)
    assert near["registered"] == [300] * 59 + [500] * 61
    assert lines(service="long", since=T + 598 * S, until=T + 602 * S)["torch"][-1] is None


def test_the_slowest_executions_are_found_across_windows(ask):
    found = ask("slowest", **LONG, **STEP)
    assert [(row["start"], row["duration"], row["process"]) for row in found] == [
        (str(T + n * 10 * S), 100 * MS + n, "slow") for n in range(59, 49, -1)
    ]


def test_a_name_is_only_ever_a_value(ask):
    assert MARKUP in by_name(ask("overview", **SHORT)["nodes"])
    assert sum(filter(None, ask("node", **SHORT, kind="range", name=MARKUP)["count"])) == 1
    assert ask("overview", service=MARKUP, version=MARKUP)["nodes"] == []


def paths_of(frames):
    def path(frame):
        return () if frame["parent"] is None else (*path(frames[frame["parent"]]), frame["name"])

    return {path(frame): frame["width"] for frame in frames}


def test_the_flame_graphs_hold_all_the_time(ask):
    host = ask("flame", **SHORT)["frames"]
    assert paths_of(host) == {
        (): 4_500_000,  # its children ran on two threads
        ("step",): 4_500_000,
        ("step", "backward"): 3_500_000,
        ("step", MARKUP): MS,
    }
    assert by_name(host)["step"]["total"] == 4 * MS
    assert paths_of(ask("flame", **SHORT, measure="gpu")["frames"]) == {
        (): 2_500_000,
        ("step",): 2 * MS,
        ("step", MARKUP): MS,
        ("step", MARKUP, "gemm"): MS,
        ("step", "ncclKernel_AllReduce"): MS,
        ("(launch not seen)",): 500_000,
        ("(launch not seen)", "Memcpy HtoD"): 500_000,
    }


def events_of(found):
    names = [found["nodes"][node]["name"] for node in found["node"]]
    return list(zip(names, found["start"], found["duration"], strict=True))


def test_the_timeline_ties_work_to_its_launch_and_gives_an_events_details(ask):
    found = ask("timeline", **SHORT)
    events = events_of(found)
    assert found["since"] == str(T)
    assert events[0] == ("step", 0, 4 * MS)
    assert events[-1] == ("note", 3 * MS, -1)
    ties = [(events[n][0], events[call][0]) for n, call in enumerate(found["launch"]) if call >= 0]
    assert ties == [("gemm", "cudaLaunchKernel")]
    assert sorted((track["sort"], track["number"]) for track in found["tracks"]) == [
        *(("stream", number) for number in "789"),
        *(("thread", number) for number in "12"),
    ]
    gemm = {"process": "short", "kind": "kernel", "name": "gemm", "duration": MS, "number": 7}
    assert ask("event", **gemm, start=T + MS)["grid"] == [4, 1, 1]
    assert ask("event", **gemm, start=T + MS + 1) is None


def test_the_timeline_has_what_began_long_before(ask):
    found = ask("timeline", service="long", process="slow", since=T + 503 * S, until=T + 504 * S)
    assert events_of(found) == [("train", -503 * S, 600 * S - 2), ("gemm", -3 * S, 4 * S)]


def test_a_diff_is_that_of_the_macro(ask):
    found = ask("diff", service="two", a="old", b="new")
    changes = {name: (n["change"], n["added_ns"]) for name, n in by_name(found["nodes"]).items()}
    assert (found["basis"], changes) == ("step", {"gemm": ("slower", 10_000), "norm": ("noise", 0)})


def test_a_diffs_advice_names_no_flag(server):
    reply = server.get("/api/page/diff", service="order", a="v1", b="v2", per="step")
    assert reply.json()["error"].endswith("Try “Per process”.")


def test_losses_are_told_for_the_chosen_processes_only(ask):
    found = ask("losses", service="lossy")
    assert [(row["reason"], row["amount"]) for row in found["lost"]] == [
        ("ring_full", "1,234 events")
    ]
    assert found["unfinished"] == 1
    assert ask("losses", **LONG) == {
        "rationed": 0,
        "lost": [],
        "unfinished": 0,
        "waiting": 0,
        "folded": 0,
        "expired": [],
        "graphs": [],
    }


@pytest.mark.parametrize("route", ["overview", "node", "slowest", "flame", "timeline", "losses"])
def test_any_time_can_be_asked_for_and_a_bad_one_is_explained(server, route):
    for since, until in [(0, 1), (0, 2**63 - 1), (2**63 - 2, 2**63 - 1)]:
        reply = server.get(f"/api/page/{route}", since=since, until=until, **STEP)
        assert reply.status == 200, reply.text
    for bad in [{"since": 5, "until": 5}, {"since": "soon"}, {"until": 2**63}]:
        reply = server.get(f"/api/page/{route}", **bad, **STEP)
        assert reply.status == 400
        assert re.search("since|until|time", reply.json()["error"])


def test_the_overview_of_a_long_time_reads_no_raw_span(workspace):
    sample.store(workspace, sample.long_job() + sample.odd_jobs())
    parts = nodes.table, nodes.running, gpu_time, memory
    with gputrail.Store(workspace.store) as store:

        def overview():
            time_range = TimeRange.of(store, Scope(None, None, T + 50 * S, T + 600 * S))
            answers = [each(store, time_range) for each in parts]
            return [*answers, nodes.charts(store, time_range, **STEP)]

        before = overview()
        [file] = workspace.store.glob("row_kind=spans/*/*.parquet")
        file.write_bytes(b"not Parquet")
        assert overview() == before


def test_a_close_up_and_the_rollups_agree_with_top(workspace):
    chance = random.Random(1)
    spans = [
        sample.host(f"n{n % 3}", n * MS, int(chance.lognormvariate(5, 3)), bytes=n)
        for n in range(900)
    ]
    sample.store(workspace, [sample.batch("p", spans)])
    ours = ["name", "count", "total", "self", "avg", "p50", "p90", "p99", "max", "allocated"]
    with gputrail.Store(workspace.store) as store:
        expected = (
            store.sql(top.top_query(Selection(), top.Order.TOTAL, 9))
            .project(
                "name, execution_count, total_time_ns, self_time_ns, avg_time_ns, p50_ns, p90_ns, "
                "p99_ns, max_time_ns, memory_allocated"
            )
            .fetchall()
        )
        for seconds, is_close_up in [(1, True), (1000, False)]:
            time_range = TimeRange.of(store, Scope(None, None, T, T + seconds * S))
            assert time_range.is_close_up == is_close_up
            found = nodes.table(store, time_range)["nodes"]
            assert [tuple(node[key] for key in ours) for node in found] == expected


def test_totals_hold_without_raw_spans(workspace, monkeypatch):
    write = Staging.write
    monkeypatch.setattr(
        Staging, "write", lambda self, kind, rows: kind == RowKind.SPANS or write(self, kind, rows)
    )
    sample.store(workspace, [sample.batch("p", [sample.host("a", 0, 5), sample.level(1, 64)])])
    with gputrail.Store(workspace.store) as store:
        time_range = TimeRange.of(store, Scope(None, None, T, T + 5))
        assert not time_range.is_close_up
        assert [node["total"] for node in nodes.table(store, time_range)["nodes"]] == [5]
        assert memory(store, time_range)["lines"][0]["bytes"][-1] == 64


def test_hours_of_idle_heartbeats_do_not_hide_the_newest_data(workspace):
    beat = otlp.span("", 0, T + 9000 * S, kind="heartbeat", sequence=1, events_before=1)
    sample.store(workspace, [sample.batch("p", [span]) for span in (sample.host("a", 0, 5), beat)])
    with gputrail.Store(workspace.store) as store:
        assert [row["last"] for row in contents.sources(store)] == [str(T + 5 + 300 * S)]


def test_what_is_too_much_for_a_browser_is_cut_and_says_where(workspace, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_EVENTS", 11)
    monkeypatch.setattr(flame, "MAX_FRAMES", 3)
    monkeypatch.setattr(nodes, "MAX_NODES", 2)
    spans = [sample.host(f"n{n % 5}", n * 7 * S, 1 + n % 5) for n in range(100)]
    sample.store(workspace, [sample.batch("p", spans)])
    scope = Scope(None, None, T, T + 700 * S)
    with gputrail.Store(workspace.store) as store:
        for around, expected in [(T + 350 * S, range(45, 56)), (None, range(89, 100))]:
            found = timeline.events(store, scope, around)
            since, until = int(found["since"]), int(found["until"])
            starts = [since + start for start in found["start"] if start >= 0]
            assert starts == [T + n * 7 * S for n in expected]
            assert starts == [at for at in range(T, T + 700 * S, 7 * S) if since <= at < until]

        time_range = TimeRange.of(store, scope)
        graph = flame.flame(store, time_range, "host")
        assert paths_of(graph["frames"]) == {(): 300, ("n4",): 100, ("n3",): 80}
        assert graph["left_out"] == 3
        assert nodes.table(store, time_range)["has_more"]


@pytest.mark.real_traces
@pytest.mark.parametrize(
    ("name", "busy_ns", "compute_ns", "exposed_ns"),
    [("a100-ddp-nccl", 157500014, 116046564, 39529327), ("h100-bert", 309437, 307197, 0)],
)
def test_busy_time_is_the_published_one(workspace, name, busy_ns, compute_ns, exposed_ns):
    assert import_traces(REAL / "kineto" / f"{name}.json.gz")[0] == 0
    [(first, last)] = workspace.stored("select first_seen_ns, last_seen_ns from processes")
    with gputrail.Store(workspace.store) as store:
        found = gpu_time(store, TimeRange.of(store, Scope(None, None, first, last)))
    steps = [b - a for a, b in zip(found["edges"], found["edges"][1:], strict=False)]
    compute, exposed, _ = (
        round(sum(share * ns for share, ns in zip(shares, steps, strict=True)))
        for shares in found["shares"].values()
    )
    assert (found["total"], compute, exposed) == (busy_ns, compute_ns, exposed_ns)
    assert workspace.stored("select span_ns from gpu_timeline") == [(found["span"],)]


@pytest.mark.real_traces
def test_a_diff_has_the_commands_verdicts_and_none_is_better_for_added_time(workspace):
    a, b = "2026.2-2gpu-before", "2026.2-2gpu-after"
    assert import_traces(*(REAL / "nsys" / f"{name}.sqlite" for name in (a, b)))[0] == 0
    found = Server(workspace).get("/api/page/diff", service="imported", a=a, b=b).json()["nodes"]
    printed = (
        workspace.cli("diff", a, b, "--limit", len(found)).stdout.split("\n\n")[0].splitlines()[2:]
    )
    verdicts = [line.split("  ")[0] for line in printed]
    assert sorted(node["verdict"] for node in found) == sorted(verdicts)
    assert {n["tone"] for n in found if n["verdict"] == "noise, despite fewer calls"} == {"noise"}
    assert max(node["added_ns"] for node in found if node["tone"] == "better") <= 0
