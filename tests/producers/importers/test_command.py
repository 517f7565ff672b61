"""`gputrail import`: many files, files again, and files that are no good."""

import gzip
import json
import os
import pty
import subprocess

import pytest
import zstandard

from tests.support import otlp
from tests.support.traces import event, import_traces, pytorch_trace, write
from tests.support.workspace import GPUTRAIL

STORED = "select service, version, rank, events_stored from processes order by all"


def with_rank(rank):
    return pytorch_trace() | {"distributedInfo": {"rank": rank}}


def test_a_folder_of_ranks_is_one_version_and_other_files_in_it_are_skipped(workspace, tmp_path):
    (tmp_path / "run 7/node").mkdir(parents=True)
    for rank in (0, 1):
        write(
            tmp_path / f"run 7/node/host_{rank}.171642332{rank}123.pt.trace.json", with_rank(rank)
        )
        write(tmp_path / f"run 7/baseline-rank{rank}.json", with_rank(rank + 10))
    (tmp_path / "run 7/notes.txt").write_text("not a trace")
    write(tmp_path / "run 7/config.json", {"lr": 0.1})
    (tmp_path / "run 7/spans.bin").write_bytes(otlp.message([otlp.span("request")]))
    done = workspace.cli("import", "run 7", "--service", "trainer")
    assert (done.stdout, done.stderr.count("skipped")) == ("", 2)
    assert workspace.stored(STORED) == [
        ("trainer", "baseline", 10, 19),
        ("trainer", "baseline", 11, 19),
        ("trainer", "node", 0, 19),
        ("trainer", "node", 1, 19),
        ("trainer", None, None, 1),
    ]


def test_a_file_again_adds_nothing_unless_its_labels_are_new(workspace, tmp_path):
    trace = write(tmp_path / "a.json", pytorch_trace())
    (tmp_path / "renamed.gz").write_bytes(gzip.compress(trace.read_bytes()))
    (tmp_path / "spans.bin").write_bytes(otlp.message([otlp.span("request")]))
    assert import_traces(trace, tmp_path / "spans.bin")[0] == 0
    said = import_traces(trace, tmp_path / "renamed.gz", tmp_path / "spans.bin")[1]
    assert said.count("it is in the store already") == 3
    import_traces(trace, trace, version="v2")
    assert workspace.stored("select version, count(*) from spans group by 1 order by 1") == [
        ("a", 19),
        ("v2", 19),
        (None, 1),
    ]
    assert workspace.stored(
        "select count(distinct (trace_id, span_id)) from spans where version is not null"
    ) == [(38,)]


def test_two_runs_or_two_copies_of_one_are_never_added_up_unasked(workspace, tmp_path):
    def saved(name, trace, mark):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        return write(tmp_path / name, trace | {"traceName": mark})

    plain = {"traceEvents": [event("", "a", 1, 1)]}
    first = [saved(f"{side}/report1.json", plain, side) for side in ("before", "after")]
    for run, ranks in [("run1", 2), ("run2", 3)]:
        for rank in range(ranks):
            saved(f"{run}/traces/rank{rank}.json", with_rank(rank), run)
    for node, rank, time in [("a", 0, 1), ("a", 0, 2), ("b", 1, 1)]:
        saved(f"{node}/job/host_1.171642332{time}.pt.trace.json", with_rank(rank), time)
    folders = ["run1/traces/../traces", "run2", "a", "b"]
    assert import_traces(*first, *(tmp_path / folder for folder in folders))[0] == 0

    copied_again = saved("run1/traces/rank1.json", with_rank(1), "whole")
    assert "version 'traces' holds another file" in import_traces(copied_again)[1]
    for labels in ({"service": "imported"}, {"version": "traces-2"}):
        said = import_traces(copied_again, **labels)[1]
        assert said.endswith("in the store already as service 'imported', version 'traces-2'")
    assert workspace.stored(
        "select version, list(rank order by rank) from processes group by 1 order by 1"
    ) == [
        ("after/report1", [None]),
        ("before/report1", [None]),
        ("job", [0, 0, 1]),
        ("run2/traces", [0, 1, 2]),
        ("traces", [0, 1]),
        ("traces-2", [1]),
    ]
    assert "totals now include both" in import_traces(copied_again, version="traces")[1]


def test_what_an_otlp_file_lost_is_in_losses_once(workspace, tmp_path):
    bad = otlp.span("bad")
    bad.span_id = b"12"
    whole = otlp.message([otlp.span("good"), bad, bad, otlp.span("cut")], {"service.version": "7"})
    (tmp_path / "spans.bin").write_bytes(whole[:-3])
    assert import_traces(tmp_path / "spans.bin", tmp_path / "spans.bin")[0] == 0
    assert workspace.stored("select service, version, reason, events from losses order by 3") == [
        ("other", "7", "cut_off", None),
        ("other", "7", "unreadable", 2),
    ]
    assert workspace.stored("select name from spans") == [("good",)]


def test_an_empty_trace_in_a_folder_is_a_failure(workspace, tmp_path):
    (tmp_path / "job").mkdir()
    write(tmp_path / "job/rank0.json", with_rank(0))
    (tmp_path / "job/rank1.json.gz").touch(), (tmp_path / "job/DONE").touch()
    failures, said = import_traces(tmp_path / "job")
    assert (failures, "rank1.json.gz: not imported: it is empty" in said) == (1, True)


def test_two_imports_of_one_file_at_once_store_it_once(workspace, tmp_path):
    trace = write(tmp_path / "a.json", [event("", "a", n, 1) for n in range(30_000)])
    both = [workspace.start([*GPUTRAIL, "import", trace]) for _ in range(2)]
    assert [process.wait(120) for process in both] == [0, 0]
    assert workspace.stored("select execution_count from node_stats") == [(30_000,)]


BAD = {
    "empty": (b"", "it is empty"),
    "blank": (b"\xef\xbb\xbf \r\n", "it is empty"),
    "picture": (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "it is none of"),
    "settings": (b'{"batch": [1, 2], "name": "x"}', "neither trace events nor OTLP"),
    "numbers": (b"[1, 2, 3]", "neither trace events nor OTLP"),
    "log": (b"[INFO] started\n" * 5000, "trace event"),
    "stump": (b'{"schemaVersion": 1, "deviceProp', "ends before its first trace event"),
    "bad gzip": (
        gzip.compress(b"[" + b"{}," * 9000)[:20] + b"\xff" * 200,
        "compressed data is damaged",
    ),
    "bad zstd": (zstandard.compress(b"[{}]") + b"garbage", "compressed data is damaged"),
    "deep event": (b'[{"ph": "X", "args": ' + b"[" * 1_000_000, "nested more than 64 deep"),
    "deep member": (b'{"a": ' + b"[" * 1_000_000, "nested more than 64 deep"),
    "huge event": (b'[{"ph": "X", "name": "' + b"x" * 5_000_000 + b'"}]', "over 4 MB"),
    "joined": (json.dumps(pytorch_trace()).encode() * 2, "more events follow its end"),
    "joined lists": (b'[{"ph": "i", "ts": 1}]\n' * 2, "more events follow its end"),
    "no times": (b'[{"ph": "X", "ts": "soon"}]', "none of its 1 event(s) could be read"),
    "newer": (otlp.message([otlp.span("a")], {"gputrail.format": 99}), "a newer gputrail"),
    "zip": (b"PK\3\4" + bytes(30), "unpack it"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "database": (b"SQLite format 3\0" + b"\1" * 5000, "damaged or cut off"),
}


def test_each_bad_file_is_named_with_its_cause_and_the_others_still_load(workspace, tmp_path):
    for name, (content, _) in BAD.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "no traces").mkdir()
    write(tmp_path / "good.json", pytorch_trace())
    done = workspace.cli("import", *BAD, "missing", "no traces", "good.json", expect=1)
    causes = {name: cause for name, (_, cause) in BAD.items()} | {
        "missing": "No such file",
        "no traces": "holds no trace",
    }
    said = dict(line.split(": ", 2)[1:] for line in done.stderr.splitlines())
    assert {name: said[name] for name, cause in causes.items() if cause not in said[name]} == {}
    assert workspace.stored(STORED) == [("imported", "good", 3, 19)]
    assert workspace.stored("from losses") == []


def test_an_import_that_fails_after_much_was_staged_leaves_nothing(workspace, tmp_path):
    spans = [
        {"name": "s" * 200, "startTimeUnixNano": n + 1, "endTimeUnixNano": n + 2}
        for n in range(1000)
    ]
    lines = (
        json.dumps(
            {"resourceSpans": [{"scopeSpans": [{"scope": {"name": str(n)}, "spans": spans}]}]}
        )
        for n in range(120)
    )
    packed = bytearray(gzip.compress("\n".join(lines).encode(), 1))
    packed[-6] ^= 1  # its checksum, which comes last
    (tmp_path / "spans.gz").write_bytes(packed)
    failures, said = import_traces(tmp_path / "spans.gz")
    assert (failures, "damaged" in said) == (1, True)
    assert workspace.stored("select count(*) from spans") == [(0,)]
    assert [
        file.name
        for file in workspace.store.rglob("*")
        if file.is_file() and "_delta_log" not in file.parts
    ] == []


def test_from_a_pipe_and_with_a_bar_on_a_terminal(workspace):
    ours, theirs = pty.openpty()
    trace = gzip.compress(json.dumps(pytorch_trace()).encode())
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    subprocess.run(
        [*GPUTRAIL, "import", "/dev/stdin"], input=trace, stderr=theirs, env=environment, check=True
    )
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert "━" in shown
    assert "imported 19 events" in shown


@pytest.mark.parametrize("name", ['it\'s "odd"; $(x).json', os.fsdecode(b"caf\xe9\n.json")])
def test_a_files_name_stays_text(workspace, tmp_path, name):
    write(tmp_path / name, pytorch_trace())
    assert len(workspace.cli("import", name).stderr.splitlines()) == 1
    assert workspace.stored("select version[:3] from processes") == [(name[:3],)]
