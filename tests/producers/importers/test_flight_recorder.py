"""Dumps of PyTorch's Flight Recorder."""

import gzip
import json
import os
import pickle
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gputrail.producers.importers.flight_recorder import plain_pickle
from tests.support.manual import examples, shell
from tests.support.stalls import dump
from tests.support.traces import REAL, import_traces

FRAMES = [
    {"name": "all_reduce", "filename": "/x/site-packages/torch/c10d.py", "line": 3},
    {"name": "train", "filename": "/job/train.py", "line": 12},
]
HUNG = [dump(3, (6, True), *[(7, False)] * (rank != 1), frames=FRAMES) for rank in range(3)]
FORMS = {
    "_dump_{}": pickle.dumps,
    "nccl_trace_rank_{}.pkl.gz": lambda value: gzip.compress(pickle.dumps(value, 2)),
    "job7-rank{}-20260101.json": lambda value: json.dumps(value).encode(),
    "{}.json": lambda value: json.dumps(value, indent=2, sort_keys=True).encode("utf-16"),
}


def write(workspace, dumps, name="_dump_{}"):
    folder = workspace.folder / "dumps"
    folder.mkdir(exist_ok=True)
    for rank, each in enumerate(dumps):
        if each is not None:
            (folder / name.format(rank)).write_bytes(FORMS[name](each))
    return folder


def culprits(workspace):
    return workspace.stored("select rank, reason from hangs where role = 'culprit' order by rank")


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_rank_and_the_stacks_once(workspace, name):
    folder = write(workspace, HUNG, name)
    assert "imported rank 2's collectives" in import_traces(folder)[1]
    assert import_traces(folder)[1].count("in the store already") == 3
    assert culprits(workspace) == [(1, "stuck")]
    assert workspace.stored("select distinct version, location, stack[-1] from hangs") == [
        ("dumps", "train (/job/train.py:12)", "all_reduce (/x/site-packages/torch/c10d.py:3)")
    ]
    workspace.cli("verify")


@examples("hangs.md", example="gputrail import dumps/")
def test_the_manuals_example(workspace, example):
    write(workspace, HUNG)
    assert "the culprit is rank 1." in shell(workspace, example.text).stdout


def test_a_healthy_jobs_dumps_name_none_though_they_are_alike(workspace):
    assert import_traces(write(workspace, [dump(3, (6, True)), dump(3), dump(3)]))[0] == 0
    assert workspace.cli_json("hangs") == []
    assert workspace.stored("select ranks, duration_ns from runs") == [(3, 0)]


def test_a_missing_dump_is_said_and_not_blamed(workspace):
    assert (
        "no dump was given for rank 1"
        in import_traces(write(workspace, [HUNG[0], None, HUNG[2]]))[1]
    )
    assert culprits(workspace) == []
    assert "Its dump is missing." in workspace.cli("hangs", "--version", "dumps").stdout


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def doubled(times, kind=list):
    value = kind(["leaf"])
    for _ in range(times):
        value = kind([value, value])
    return value


def inside_itself():
    value = []
    value.append(value)
    return value


def with_sizes(value, protocol=4):
    return pickle.dumps({"entries": [{"input_sizes": value}]}, protocol)


REFUSED = {
    **{
        f"code{n}": (with_sizes(MakesAFolder(), n), "names a class or a function") for n in range(6)
    },
    "doubled": (with_sizes(doubled(100)), "nested far deeper"),
    "repeated": (with_sizes([[["x" * 1000] * 1000] * 1000] * 1000), "repeats its values"),
    "cycle": (with_sizes(inside_itself()), "nested far deeper"),
    "key": (b"\x80\x02}" + pickle.dumps(doubled(100, tuple), 2)[2:-1] + b"Ns.", "has a key"),
    "length": (b"\x80\x04\x8d" + (2**60).to_bytes(8, "little") + b"x.", "damaged"),
    "memo": (b"\x80\x02Nr\xff\xff\xff\x7f", "damaged"),
    "many": (b"\x80\x02" + b"}" * 2_000_000 + b".", "far more values"),
    "packed": (gzip.compress(b"\x80\x02" + bytes(65 << 20), 1), "over 64 MB"),
    "set": (with_sizes({1}), "more than numbers"),
    "cut": (pickle.dumps(HUNG[0])[:-20], "cut off"),
    "cut_json": (json.dumps(HUNG[0]).encode()[:-20], "cut off"),
    "entries": (pickle.dumps({"entries": [3]}), "not a list of collectives"),
    "rank": (pickle.dumps(dump(1)), "in none of its groups"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_no_plain_dump_is_refused(workspace, case, monkeypatch):
    monkeypatch.chdir(workspace.folder)
    content, words = REFUSED[case]
    (write(workspace, []) / "_dump_2").write_bytes(content)
    failures, said = import_traces(workspace.folder / "dumps")
    assert (failures, words in said) == (1, True), said
    assert not (workspace.folder / "made").exists()
    assert workspace.stored("from processes") == []


def test_a_dump_needs_a_rank_and_other_pickles_are_skipped(workspace):
    folder = write(workspace, HUNG)
    (folder / "model.pkl").write_bytes(pickle.dumps(MakesAFolder()))
    (folder / "dump").write_bytes(pickle.dumps(HUNG[0]))
    failures, said = import_traces(folder)
    assert failures == 1
    assert "model.pkl: skipped" in said
    assert "only a dump's name says which rank" in said


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


@given(PLAIN, st.integers(2, 5))
def test_plain_data_reads_as_it_would_through_json(value, protocol):
    assert plain_pickle.load(pickle.dumps([value, value], protocol)) == json.loads(
        json.dumps([value, value])
    )


@pytest.mark.real_traces
@pytest.mark.parametrize("missing", [None, 3, 8])
@pytest.mark.parametrize(
    ("name", "reason"), [("gpu_error_2nd", "gpu_stuck"), ("lock_gil_1st", "stuck")]
)
def test_real_hangs_give_the_ranks_that_the_faults_were_put_in(workspace, name, reason, missing):
    folder = workspace.folder / name
    folder.mkdir()
    for rank in set(range(16)) - {missing}:
        shutil.copy(REAL / "flight-recorder" / name / f"_dump_{rank}", folder)
    assert import_traces(folder)[0] == 0
    assert culprits(workspace) == [(9, reason), (14, reason)]
    others = workspace.stored("select rank from hangs where role = 'unknown'")
    assert others == ([] if missing is None else [(missing,)])


def test_a_stuck_ranks_dump_counts_again_in_a_later_folder(workspace):
    earlier = write(workspace, [HUNG[1]] * 3).rename(workspace.folder / "earlier")
    assert import_traces(earlier, write(workspace, HUNG))[0] == 0
    assert culprits(workspace) == [(1, "stuck")]


def test_gloos_dumps_list_no_ranks(workspace):
    dumps = [dump(0, (6, True), *[(7, False)] * (rank != 3)) for rank in range(4)]
    assert "for rank 1" in import_traces(write(workspace, [dumps[0], None, *dumps[2:]]))[1]
    assert culprits(workspace) == [(3, "stuck")]
    assert workspace.stored("select rank from hangs where reason = 'not_recorded'") == [(1,)]
