import gzip
import json
from collections import defaultdict
from decimal import Decimal

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gputrail
from gputrail.schemas import native
from gputrail.sinks.exports.spans import batches
from tests.sinks.exports.samples import (
    assert_same,
    event,
    imported,
    rows_of,
    store_events,
)
from tests.support.otlp import EPOCH_NS, span
from tests.support.traces import REAL, import_traces, pytorch_trace, write
from tests.support.viewers import perfetto_rows

SPANS = "select * exclude (process, resource, scope, events, links, otlp_fields) from spans"
KEPT = "from node_stats", SPANS
AT = "2027-01-15T08:00:00.000{:03}Z".format  # microseconds after EPOCH_NS


def read(file):
    return json.loads(file.read_text(), parse_float=Decimal)


def slices_by_lane(events):
    """Fails unless those of each lane nest."""
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    lanes, open_ends = defaultdict(list), defaultdict(list)
    for e in (e for e in events if e["ph"] in "Xi"):
        lanes[names[e["tid"]]].append(e["name"])
        ends, end = open_ends[e["tid"]], e["ts"] + e.get("dur", 0)
        while ends and ends[-1] <= e["ts"]:
            ends.pop()
        assert not ends or end <= ends[-1]
        ends.append(end)
    return lanes


def test_a_recording_comes_back_with_the_same_spans_and_reports(workspace, gpu_job, export):
    kinds = "range gpu_range kernel memcpy runtime marker message alloc free"
    assert {kind for (kind,) in workspace.stored("select kind from spans")} >= set(kinds.split())
    assert workspace.stored("select count(*) from spans where unfinished") == [(2,)]

    file = export("perfetto", "t.json")
    lanes = slices_by_lane(read(file)["traceEvents"])
    assert lanes["GPU 0 stream 8"] == ["Memcpy HtoD (Unknown -> Unknown)"] * 6
    assert "node" in lanes["GPU 0 stream 7, lane 2"]
    views = "node_windows", "allocations", "gpu_steps", "memory_timeline"
    reports = [f"select * exclude (process) from {view}" for view in views]
    assert_same(workspace.store, imported(file), *KEPT, "from path_tree", *reports)


@pytest.mark.heavy
def test_the_demo_and_a_pytorch_trace_come_back_through_gzip(workspace, export, tmp_path):
    workspace.cli("demo", "--steps", 20, "--record-only")
    import_traces(write(tmp_path / "torch.json", pytorch_trace()))
    file = export("perfetto", "t.json.gz")
    assert (
        "so a viewer will round"
        in json.loads(gzip.decompress(file.read_bytes()))["otherData"]["warnings"][0]
    )
    assert_same(workspace.store, imported(file), *KEPT)


@pytest.mark.real_traces
@pytest.mark.heavy
@pytest.mark.parametrize("folder", ["kineto", "nsys", "chrome", "otlp"])
def test_real_traces_come_back(workspace, export, folder):
    import_traces(REAL / folder)
    digest = f"select version, kind, count(*), sum(hash(s)) from ({SPANS}) s group by all"
    again = imported(export("perfetto", "t.json"))
    assert_same(workspace.store, again, "from node_stats", digest)


def test_times_count_from_the_first_event_so_that_doubles_hold_them(workspace, export):
    store_events(
        workspace, event("a", 1, 2), event("b", 86_400 * 10**9 + 2, 1_000_001), process_pid=7
    )
    trace = read(export("perfetto", "t.json"))
    assert trace["baseTimeNanoseconds"] == EPOCH_NS + 1
    assert trace["traceEvents"][0]["args"]["name"] == "other (pid 7)"
    slices = [e for e in trace["traceEvents"] if e["ph"] == "X"]
    times = [(round(float(e["ts"]) * 1000), round(float(e["dur"]) * 1000)) for e in slices]
    assert times == [(0, 2), (86_400 * 10**9 + 1, 1_000_001)]


def test_a_slice_lies_under_its_parent_and_under_nothing_else(workspace, export):
    parent = event("parent", 0, 100)
    first, second = event("first", 10, 50, parent=parent), event("second", 20, 20, parent=parent)
    store_events(
        workspace,
        parent,
        first,
        second,
        event("in second", 20, 20, parent=second),
        event("mark", 25, kind="marker", parent=second),
        event("unrelated", 30, 5),
        event("outlasts", 90, 20, parent=parent),
        event("later", 200, 1),
    )
    assert slices_by_lane(read(export("perfetto", "t.json"))["traceEvents"]) == {
        "thread": ["parent", "first", "later"],
        "thread, lane 2": ["second", "in second", "mark", "outlasts"],
        "thread, lane 3": ["unrelated"],
    }


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(*[st.integers(0, 12)] * 4, st.sampled_from(["range", "runtime"])), min_size=1
    )
)
def test_any_slices_nest_in_their_lanes(slices):

    rows = duckdb.sql(
        f"""select a::bigint as start_ns, b::bigint as duration_ns, c::bigint as span_id,
                   d::bigint as parent_span_id, kind
            from (values {str(slices)[1:-1]}) t(a, b, c, d, kind) order by a, b desc"""
    )
    text = b"".join(native.ChromeExport(0, 1).write(*batch) for batch in batches(rows))
    lanes = slices_by_lane(json.loads(b"[" + text[1:] + b"]", parse_float=Decimal))
    assert sum(map(len, lanes.values())) == len(slices)


def test_a_window_has_what_overlaps_it_and_memory_from_before_it(workspace, export):
    def alloc(at_ns, address):
        return event("x", at_ns, kind="alloc", bytes=8, address=address, device=0)

    store_events(
        workspace,
        *(event("before", 0, 2000), event("around", 0, 9000), event("at the end", 4000, 1)),
        *(event("into", 1999, 2, step=3), event("out of", 3999, 500, step=4)),
        *(alloc(10, 1), alloc(3000, 2), alloc(5000, 3)),
        event("gputrail.device", 2000, kind="sample", device=0),
    )
    events = read(export("perfetto", "t.json", "--since", AT(2), "--until", AT(4)))["traceEvents"]
    assert [e["name"] for e in events if e["ph"] == "X"] == ["around", "into", "out of"]
    levels = [(e["ts"], e["name"], e["args"]) for e in events if e["ph"] == "C"]
    assert sorted(levels) == [
        (n, "GPU 0 memory", {"registered_bytes": b}) for n, b in [(2, 8), (3, 16)]
    ]

    events = read(export("perfetto", "t.json", "--steps", 3))["traceEvents"]
    assert [e["name"] for e in events if e["ph"] in "Xi"] == ["into", "gputrail.device"]


def test_spans_with_no_start_are_counted_and_those_with_no_end_stay_so(
    workspace, command, tmp_path
):
    store_events(workspace, span("timeless", 0, 0), span("backwards", -5), span("", 3))
    said = command("export", "perfetto", "-o", tmp_path / "t.json").err
    assert "1 span(s) have no start time" in said
    assert_same(workspace.store, imported(tmp_path / "t.json"), f"{SPANS} where start_ns > 0")


def test_its_own_store_takes_it_only_under_other_labels(recording, export):
    with gputrail.range("once"):
        pass
    recording.deliver()
    file = export("perfetto", "t.json")
    assert "in the store already" in import_traces(file)[1]
    import_traces(file, version="copy")
    counts = "select service, version, execution_count from node_stats"
    assert rows_of(recording.store, counts) == [("test", "1", 1), ("test", "copy", 1)]


def test_damage_to_an_export_is_counted_when_it_is_imported(workspace, export):
    store_events(workspace, *(event(name, at, 1) for at, name in enumerate("abcd")))
    file = export("perfetto", "t.json")
    text = (
        file.read_text().replace('"ts":0.001', '"ts":9e15').replace('"labels": "', '"labels": "[')
    )
    file.write_text(text[: text.index('"name":"d"')])
    again = imported(file)
    assert rows_of(again, "select name from spans") == [("a",), ("c",)]
    assert rows_of(again, "select reason, events from losses") == [
        ("cut_off", None),
        ("unreadable", 1),
    ]


def test_an_attribute_with_a_reserved_name_is_left_out_for_that_reason(workspace, export):
    store_events(workspace, event("a", 0, 1, flops=float("inf")))
    said = import_traces(export("perfetto", "t.json"), service="again")
    assert "1 argument(s) were left out: their names begin with `gputrail.`" in str(said)


def test_a_newer_export_is_refused(tmp_path):
    file = write(tmp_path / "t.json", {"gputrailExport": 2, "traceEvents": []})
    assert import_traces(file) == (
        1,
        f"{file}: not imported: a newer gputrail exported it; upgrade this one",
    )


def test_an_export_of_a_format_before_the_first_is_refused(tmp_path):
    file = write(tmp_path / "t.json", {"gputrailExport": 0, "traceEvents": []})
    assert "no release of gputrail wrote" in import_traces(file)[1]


def assert_perfetto_agrees(workspace, file):
    """Returns its arrows and its counters."""
    faults, slices, arrows, counters = perfetto_rows(
        file,
        "select json_array(name, value) r from stats where value > 0 and severity != 'info'",
        "select json_array(category, name, ts, dur) r from slice",
        """select json_array(a.category, b.category, count(*)) r
           from flow join slice a on a.id = slice_out join slice b on b.id = slice_in
           where extract_arg(a.arg_set_id, 'args.correlation_id')
               = extract_arg(b.arg_set_id, 'args.correlation_id')
           group by a.category, b.category""",
        """select json_array(name, max(value)) r
           from counter join counter_track t on t.id = track_id group by name""",
    )
    assert faults == []
    times = "start_ns - min(start_ns) over (), coalesce(duration_ns, 0)"
    expected = rows_of(workspace.store, f"select kind, name, {times} from spans")
    assert sorted(map(tuple, slices)) == sorted(expected)
    return arrows, dict(counters)


@pytest.mark.heavy
def test_perfetto_itself_reads_each_slice_arrow_and_counter(workspace, gpu_job, export):
    [(now_ns,)] = workspace.stored("select min(start_ns) from spans")
    reading = event(
        "gputrail.device", now_ns + 25 * 86_400 * 10**9 + 1 - EPOCH_NS, kind="sample", device=1
    )
    reading.attributes.add(key="gpu_percent").value.int_value = 97
    store_events(workspace, reading)
    arrows, counters = assert_perfetto_agrees(workspace, export("perfetto", "t.json"))
    assert arrows == [["runtime", "kernel", 18], ["runtime", "memcpy", 6]]
    assert counters["GPU 1 gpu_percent"] == 97
    assert counters["host memory registered_bytes"] == 3 * 4096


@pytest.mark.real_traces
@pytest.mark.heavy
@pytest.mark.parametrize(
    "name", ["kineto/v100-resnet50-2021.json.gz", "nsys/2026.2-2gpu-after.sqlite"]
)
def test_perfetto_itself_reads_real_traces(workspace, export, name):
    import_traces(REAL / name)
    arrows, _ = assert_perfetto_agrees(workspace, export("perfetto", "t.json"))
    [(launched,)] = workspace.stored(
        """select count(*) from spans work semi join spans call
           on call.kind = 'runtime' and call.process = work.process
           and call.correlation_id = work.correlation_id and call.start_ns < work.start_ns
           where work.kind in ('kernel', 'memcpy', 'memset')"""
    )
    assert sum(count for *_, count in arrows) == launched > 0
