"""PyTorch's and Chrome's JSON."""

import gzip
import json
import random
import re
from decimal import Decimal

import pytest
import zstandard

from gputrail.app.importer import Importer
from gputrail.schemas.config.settings import load_settings
from tests.support.traces import BASE_NS, event, import_traces, pytorch_trace, write

ROWS = """select version, kind, name, path, start_ns, duration_ns, self_ns, step, thread_id, device,
                 stream, bytes, flops, grid from spans order by all"""


def imported(workspace, content, query="select name from spans order by start_ns"):
    (workspace.folder / "trace.json").write_text(
        content if isinstance(content, str) else json.dumps(content)
    )
    failures, said = import_traces(workspace.folder / "trace.json")
    assert failures == 0, said
    return workspace.stored(query), said


def import_each(folder, contents):
    """Import each content under its key as the version, and return each one's warnings."""
    importer, notes, file = Importer(load_settings()), {}, folder / "no suffix"
    for version, content in contents.items():
        file.write_bytes(content)
        task = importer.new_task(file, None, str(version), [file], lambda _: None)
        importer.take_file(task)
        notes[version] = task.notes
    return notes


def test_a_pytorch_trace_becomes_what_a_recording_would_be(workspace):
    rows, said = imported(
        workspace,
        pytorch_trace(),
        f"""select kind, name, path, start_ns - {BASE_NS}, duration_ns, step from spans
            order by 4, 1""",
    )
    step, linear = "ProfilerStep", "ProfilerStep/nn.Module: Linear_0"
    addmm, backward = f"{linear}/aten::addmm", "ProfilerStep/backward\\/all"
    assert rows == [
        ("span", "train.py(7): step", None, 90_000, 1_000_000, None),
        ("kernel", "launched before the trace", None, 95_000, 5000, None),
        ("range", step, step, 100_001, 899_999, 4),
        ("range", "nn.Module: Linear_0", linear, 105_000, 105_000, 4),
        ("span", "<built-in method linear of type object>", None, 110_000, 95_000, 4),
        ("range", "aten::addmm", addmm, 120_000, 80_000, 4),
        ("alloc", "torch", addmm, 125_000, None, 4),
        ("span", "Stream Sync", None, 125_000, 2_000_000, None),
        ("gpu_range", step, step, 125_500, 1_404_500, 4),
        ("kernel", "void gemm<float>(int)", addmm, 125_500, 10_250, 4),
        ("runtime", "cudaLaunchKernel", addmm, 130_000, 2000, 4),
        ("range", "backward/all", backward, 500_000, 100_000, 4),
        ("runtime", "cudaLaunchKernel", backward, 502_000, 2000, 4),
        ("memset", "Memset (Device)", backward, 505_000, 1000, 4),
        ("range", "AddmmBackward0", f"{backward}/AddmmBackward0", 510_000, 50_000, 4),
        ("runtime", "cudaLaunchKernel", f"{backward}/AddmmBackward0", 520_000, 2000, 4),
        ("free", "torch", step, 700_000, None, 4),
        ("range", "aten::after_the_step", "aten::after_the_step", 1_001_000, 1000, None),
        ("kernel", "ncclKernel_AllReduce", f"{backward}/AddmmBackward0", 1_500_000, 30_000, 4),
    ]
    assert said.endswith("trace.json: imported 19 events as service 'imported', version 'trace'")
    assert workspace.stored("select pid, rank, ended, sources from processes") == [
        (10, 3, "imported", ["kineto"])
    ]
    assert workspace.stored(
        """select self_time_ns, memory_allocated, flops from node_stats
           where kind = 'range' and name in ('ProfilerStep', 'aten::addmm') order by name"""
    ) == [(899_999 - 205_000, 512, None), (80_000, 512, 2 * 3 * 4 * 5)]
    assert workspace.stored(
        """select short_name, device, stream, grid, block, thread_name, correlation_id from spans
           where name like '%gemm%'"""
    ) == [("gemm", 1, 7, [4, 1, 1], [64, 1, 1], "python", 21)]
    assert workspace.stored("select device, bytes, freed_ns - allocated_ns from allocations") == [
        (1, 512, 575_000)
    ]
    assert workspace.stored("select busy_ns, comm_ns from gpu_timeline") == [(46_250, 30_000)]
    assert workspace.stored("select attributes from spans where name = 'aten::addmm'") == [
        ('{"Input Dims":[[5],[3,4],[4,5]]}',)
    ]


def reordered(value):
    if isinstance(value, dict):
        return {key: reordered(value[key]) for key in reversed(value)}
    return [reordered(item) for item in value] if isinstance(value, list) else value


def in_the_old_words(text):
    for new, old in [
        ("cpu_op", "Operator"),
        ("cuda_runtime", "Runtime"),
        ("kernel", "Kernel"),
        ("gpu_memset", "Memset"),
    ]:
        text = text.replace(f'"cat": "{new}"', f'"cat": "{old}"')
    text = re.sub(r'"tid": 7,(?=[^}]*"stream")', '"tid": "stream 7",', text)
    return text.replace('"tid": 10,', '"tid": "10",')


def test_a_file_reads_the_same_however_it_was_saved(workspace, tmp_path):
    trace = pytorch_trace()
    plain, pretty = json.dumps(trace), json.dumps(trace, indent=2)
    shuffled = trace | {
        "traceEvents": random.Random(1).sample(trace["traceEvents"], len(trace["traceEvents"]))
    }
    half, large = len(plain) // 2, "x" * 20_000_000
    forms = {
        "plain": plain.encode(),
        "pretty with CRLF": pretty.replace("\n", "\r\n").encode(),
        "tight": json.dumps(trace, separators=(",", ":")).encode(),
        "byte-order mark": plain.encode("utf-8-sig"),
        "UTF-16": pretty.encode("utf-16"),
        "UTF-16 big-endian with no mark": plain.encode("utf-16-be"),
        "UTF-32": plain.encode("utf-32"),
        "keys reversed": json.dumps(reordered(trace)).encode(),
        "events shuffled": json.dumps(shuffled).encode(),
        "numbers as strings": re.sub(r"(?<=[ \[])(-?\d[\d.]*)(?=[,}\]])", r'"\1"', plain).encode(),
        "exponents": plain.replace("100.001", "1.00001E+2")
        .replace('"ts": 500,', '"ts": 5e2,')
        .encode(),
        "commas left over": plain.replace("}}", "},}").replace('}], "base', '},], "base').encode(),
        "a large member first": f'{{"log": ["{large}", {{"]": "\\""}}], {plain[1:]}'.encode(),
        "the format of 2021": in_the_old_words(plain).encode(),
        "gzip": gzip.compress(plain.encode()),
        "gzip in two parts": gzip.compress(plain[:half].encode())
        + gzip.compress(plain[half:].encode()),
        "gzip padded with zeros": gzip.compress(plain.encode()) + bytes(512),
        "zstd in two frames": zstandard.compress(plain[:half].encode())
        + zstandard.compress(plain[half:].encode()),
        "gzip of zstd": gzip.compress(zstandard.compress(plain.encode())),
        "zstd of UTF-16": zstandard.compress(plain.encode("utf-16")),
    }
    assert import_each(tmp_path, forms) == {name: [] for name in forms}
    stored = {name: [] for name in forms}
    for name, *row in workspace.stored(ROWS):
        stored[name].append(row)
    assert len(stored["plain"]) == 19
    assert stored == dict.fromkeys(forms, stored["plain"])
    assert workspace.stored("select count(*), min(rank) from processes") == [(len(forms), 3)]


def test_old_memory_events_with_no_address_are_not_paired(workspace):
    events = [
        event("cpu_instant_event", "[memory]", at, 0, Bytes=size) | {"ph": "i"}
        for at, size in enumerate([8, 16, -16])
    ]
    rows, _ = imported(workspace, events, "select bytes, freed_ns from allocations order by 1")
    assert rows == [(8, None), (16, None)]


def test_times_are_exact_where_a_double_is_not(workspace):
    chance = random.Random(3)
    times = sorted(Decimal(BASE_NS + chance.randrange(10**12)).scaleb(-3) for _ in range(500))
    events = ",".join(f'{{"ph":"X","name":"a","ts":{ts},"dur":0.001}}' for ts in times)
    rows, _ = imported(
        workspace, f"[{events}]", "select start_ns, duration_ns from spans order by 1"
    )
    assert rows == [(int(ts * 1000), 1) for ts in times]


@pytest.mark.parametrize(
    "name",
    [
        '{"device": "cpu", "dtype": "float32"}(12): run',
        'say "hi"',
        '"quoted"',
        "C:\\Users\\new\\train.py(3): main",
        "lib\\threading.py(9): run",
        "ends in \\",
        "a\nline",
    ],
)
def test_a_name_that_pytorch_left_unescaped(workspace, name):
    events = [
        event("python_function", text, ts, 1, note=text) for ts, text in enumerate(["a", "@", "z"])
    ]
    text = json.dumps({"traceEvents": events}, indent=2).replace('"name": "@"', f'"name": "{name}"')
    rows, said = imported(workspace, text)
    assert (rows, said.count("\n")) == ([("a",), (name,), ("z",)], 0)


def test_arguments_of_every_shape_and_text_that_is_not_utf8(workspace, tmp_path):
    (tmp_path / "t.json").write_bytes(
        b'[{"ph":"X","name":"caf\xe9 \\u00e9\\ud83d\\ude00\\ud800","ts":1,"dur":1,'
        b'"args":{"a\\"b":[1,2.5,null,true],'
        b'"wide":18446744073709551615,"map":{"k":"\xff"},"nan":NaN,"gputrail.kind":"kernel",'
        b'"long":"' + b"x" * 5000 + b'","huge":[' + b"1," * 9000 + b"1]}},"
        b'{"ph":"X","name":"b","ts":2,"dur":1,"args":{"group": ""default_pg"", "ranks": , "n": 2}}]'
    )
    assert "2 argument(s) were left out" in import_traces(tmp_path / "t.json")[1]
    [(kind, name, first), (*_, second)] = workspace.stored(
        "select kind, name, attributes from spans order by start_ns"
    )
    first = json.loads(first)
    assert (kind, name, len(first.pop("long")), "nan" in first) == (
        "range",
        "caf\ufffd é😀\ufffd",
        4000,
        True,
    )
    del first["nan"]
    assert first == {
        'a"b': [1, 2.5, None, True],
        "wide": "18446744073709551615",
        "map": {"k": "\ufffd"},
    }
    assert json.loads(second) == {"group": '"default_pg"', "ranks": None, "n": 2}


def test_chromes_other_phases_in_an_array_that_is_not_closed(workspace):
    rows, said = imported(
        workspace,
        """[{}, {"ph": "E", "ts": -1, "pid": 1},
        {"ph": "B", "name": "outer", "ts": 0, "pid": 1, "args": {"a": 1}},
        {"ph": "B", "name": "inner", "ts": 1, "pid": 1},
        {"ph": "X", "name": "cpu only", "cat": "kernel", "ts": 2, "tdur": 3, "pid": 1},
        {"ph": "b", "name": "request", "id": "0x1", "cat": "net", "ts": 6, "pid": 1},
        {"ph": "b", "name": "request", "id2": {"local": 2}, "cat": "net", "ts": 7, "pid": 1},
        {"ph": "i", "name": "tick", "ts": 8, "pid": 1},
        {"ph": "E", "ts": 9, "pid": 1},
        {"ph": "E", "name": "outer", "ts": 20, "pid": 1, "args": {"b": 2}},
        {"ph": "e", "name": "request", "id": "0x1", "cat": "net", "ts": 12, "pid": 1, "tid": 5},
        {"ph": "C", "name": "queue", "ts": 13, "pid": "other", "tid": "main", "args": {"depth": 4}},
        {"ph": "N", "name": "object", "ts": 14, "id": 1},
        {"ph": "B", "name": "never ends", "ts": 15, "pid": "other", "tid": "main"},
        """,
        """select kind, path, duration_ns // 1000, self_ns // 1000, unfinished, pid from spans
           order by start_ns""",
    )
    assert rows == [
        ("range", "outer", 20, 1, False, 1),
        ("range", "outer/inner", 8, 5, False, 1),
        ("range", "outer/inner/cpu only", 3, 3, False, 1),
        ("range", "outer/request", 6, 6, False, 1),
        ("range", "outer/request", 13, None, True, 1),
        ("marker", "outer/inner", None, None, False, 1),
        ("sample", "", None, None, False, None),
        ("range", "never ends", 5, None, True, None),
    ]
    assert "1 end(s) had no begin" in said
    assert "cut off" not in said
    assert workspace.stored("select attributes from spans where name = 'outer'") == [
        ('{"a":1,"b":2}',)
    ]


def test_ranges_that_cross_and_more_open_than_the_recorder_keeps(workspace):
    crossing = [
        event("", "a", 0, 100),
        event("", "b", 10, 20),
        event("", "c", 20, 50),
        event("", "d", 40, 30.5),
    ]
    deep = [event("", "x", 1000 + n, 20_000 - 2 * n, tid=11) for n in range(5000)]
    rows, _ = imported(
        workspace,
        crossing + deep,
        "select path, self_ns from spans where thread_id = 10 order by start_ns",
    )
    assert rows == [("a", 39_500), ("a/b", 20_000), ("a/c", 20_000), ("a/c/d", 30_500)]
    assert workspace.stored("select execution_count from node_stats where name = 'x'") == [(5000,)]


def test_a_file_that_is_cut_off_anywhere_gives_its_whole_events(workspace, tmp_path):
    events = [
        json.dumps(event("cpu_op", f"op {n}", n, 0.5, Input_Dims=[[1], []])) for n in range(3)
    ]
    text = '{"traceEvents": [' + ", ".join(events) + '], "traceName": "x"}'
    ends = [text.index(one) + len(one) for one in events]
    cuts = [*range(ends[0], len(text), 23), ends[1] - 1, ends[1], ends[2] + 1, len(text) - 1]
    for cut, notes in import_each(tmp_path, {cut: text[:cut].encode() for cut in cuts}).items():
        assert "it is cut off" in notes[-1], cut
    assert dict(workspace.stored("select version::int, events_stored from processes")) == {
        cut: sum(end <= cut for end in ends) for cut in cuts
    }
    assert set(workspace.stored("select stage, reason, events from losses")) == {
        ("import", "cut_off", None)
    }
    assert "some events (cut_off)" in workspace.cli("top").stderr


def test_an_archive_that_is_cut_off(workspace, tmp_path):
    text = json.dumps(
        [event("", str(random.Random(n).random()), n, 1) for n in range(20_000)]
    ).encode()
    for version, packed in [("gzip", gzip.compress(text)), ("zstd", zstandard.compress(text))]:
        (tmp_path / "cut").write_bytes(packed[: len(packed) // 2])
        assert "it is cut off" in import_traces(tmp_path / "cut", version=version)[1]
    assert [
        5000 < count < 15_000
        for (count,) in workspace.stored("select events_stored from processes")
    ] == [True, True]


def test_broken_events_are_counted_and_their_neighbours_kept(workspace):
    good = [json.dumps(event("", name, ts, 1)) for ts, name in enumerate("abc")]
    broken = [
        '{"ph": "X", "name": "x" "ts": 1}',
        '{"ph": "X", "ts": "soon"}',
        '{"ph": "X", "ts": 1, "dur": -5}',
        '{"ph": "X", "ts": 1e30}',
        "7",
    ]
    listed = [good[0], *broken[:2], good[1], *broken[2:], good[2], '{"ph": "X" "ts": 2}']
    rows, said = imported(
        workspace,
        f'{{"traceEvents": [{", ".join(listed)}], "baseTimeNanoseconds": 5}}',
        "select name, start_ns from spans order by 2",
    )
    assert rows == [("a", 5), ("b", 1005), ("c", 2005)]
    assert workspace.stored("select reason, events from losses") == [("unreadable", 6)]
    assert "6 event(s) could not be read" in said


@pytest.mark.parametrize(
    "broken",
    [
        '{"ph": "X", "ts": 2 2, "args": {"list": [{"a": 1}], "z": 1}}',
        '{"ph": "X", "ts": 2 2, "args": {"list": [{"a": 1}, {"b": 2}, {"c": 3}]}, "dur": 1}',
        '{"ts": 2 2, "args": {"list": [{"a": 1}, {"b": 2}]}, "ph": "X"}',
        '{"ph": "X", "name": ""ph"", "pid": 1, "ts": 2}',
    ],
)
def test_a_broken_event_costs_only_itself(workspace, broken):
    good = [json.dumps(event("", name, ts, 1)) for ts, name in enumerate("abc")]
    listed = ", ".join([good[0], broken, good[1], broken, broken, good[2]])
    rows, _ = imported(workspace, f'{{"traceEvents": [{listed}]}}')
    assert rows == [("a",), ("b",), ("c",)]
    assert workspace.stored("select reason, events from losses") == [("unreadable", 3)]


def test_the_date_comes_after_an_unescaped_file_name_or_is_said_to_be_missing(workspace, tmp_path):
    whole = json.dumps({"host_name": "@"} | pytorch_trace()).replace("@", 'a "b" c')
    whole = whole.replace('"baseTime', '"traceName": "C:\\tmp\\", "baseTime')
    rows, said = imported(workspace, whole, "select min(start_ns) from spans")
    assert (rows, said.count("\n")) == ([(BASE_NS + 90_000,)], 0)
    assert "its times lie in 1970" in imported(workspace, whole[:-60])[1]


def test_more_paths_than_a_recording_keeps_and_one_that_is_too_long(workspace):
    events = [event("", f"iteration {n}", 10 * n, 9) for n in range(70_000)]
    events += [event("", "x" * 3000, 1, 5), event("", "inside", 2, 1)]
    rows, said = imported(workspace, events, "select count(*) from spans where path = '(overflow)'")
    assert (rows, "2 range(s) have the path (overflow)" in said) == ([(2,)], True)


def test_ranks_that_were_merged_into_one_file_are_not_mixed_up(workspace, tmp_path):
    trace = pytorch_trace()
    trace["traceEvents"].append(
        event("cuda_runtime", "cudaLaunchKernel", 1, 1, 20, 20, correlation=21)
    )
    assert "import each rank's own file" in import_traces(write(tmp_path / "all.json", trace))[1]
    assert workspace.stored(
        "select count(*), count(path), count(rank) from spans where kind = 'kernel'"
    ) == [(3, 0, 0)]
