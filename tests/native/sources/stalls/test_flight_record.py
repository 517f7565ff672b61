"""Flight Recorder's dumps as reports of stalls."""

import json

import pytest

from gputrail.schemas import native


def entry(sequence, name="nccl:all_reduce", group="0", **others):
    return {
        "process_group": [group, "default_pg"],
        "pg_id": 0,
        "collective_seq_id": sequence,
        "p2p_seq_id": 0,
        "profiling_name": name,
        "input_sizes": [[8, 2]],
        "output_sizes": [[16]],
        "input_dtypes": ["Float"],
        "time_created_ns": 1758580156095401071,
        "state": "scheduled",
        "retired": False,
        "is_p2p": False,
    } | others


def report_of(*entries, ranks="[4, 6]"):
    dump = {"pg_config": {"0": {"name": "0", "desc": "default_pg", "ranks": ranks}}}
    return json.loads(native.stall_of_flight_record(json.dumps(dump | {"entries": entries})))


def pending(*entries):
    return [c["sequence"] for c in report_of(*entries)["collectives"] if c["is_pending"]]


@pytest.mark.parametrize("ranks", ["[4, 6]", [4, 6]])
def test_an_entry_keeps_its_identity_and_its_exact_time(ranks):
    assert report_of(entry(17), ranks=ranks) == {
        "state": "stalled",
        "groups": [
            {"name": "0", "description": "default_pg", "ranks": [4, 6], "last_sequence": 17}
        ],
        "collectives": [
            {
                "group": "0",
                "backend": "nccl",
                "sequence": 17,
                "operation": "all_reduce",
                "is_p2p": False,
                "peer": None,
                "input_sizes": [[8, 2]],
                "output_sizes": [[16]],
                "dtypes": ["Float"],
                "created_ns": 1758580156095401071,
                "is_pending": True,
            }
        ],
    }


def test_either_backends_mark_says_that_a_collective_has_finished():
    entries = entry(1, retired=True), entry(2, state="completed"), entry(3, state="started")
    assert pending(*entries) == [3]


def test_a_batch_finishes_with_its_own_entry():
    def batch(number, **state):
        given = {"is_p2p": True, "p2p_seq_id": number}
        return entry(0, "nccl:send 0->1", **given), entry(0, "nccl:coalesced", **given | state)

    assert pending(*batch(1, retired=True), *batch(2)) == [2, 2]


def test_a_receive_names_its_peer_in_the_whole_job_and_is_no_collective():
    report = report_of(
        entry(3, retired=True), entry(4, "gloo:recv 0<-1", is_p2p=True, p2p_seq_id=9)
    )
    receive = report["collectives"][0]
    assert (receive["operation"], receive["peer"], receive["sequence"]) == ("recv", 6, 9)
    assert report["groups"][0]["last_sequence"] == 3


def test_a_group_that_was_made_anew_forgets_its_namesake():
    assert pending(entry(70), entry(1, pg_id=1)) == [1]


def test_a_long_dump_keeps_the_oldest_pending_and_the_newest_finished():
    entries = [entry(n, retired=n < 1000) for n in range(2000)]
    sequences = [collective["sequence"] for collective in report_of(*entries)["collectives"]]
    assert sequences == [*range(1000, 1016), 997, 998, 999]
    many = report_of(*(entry(1, group=str(n)) for n in range(20_000)), ranks=[*range(100_000)])
    assert len(json.dumps(many, separators=",:")) < native.MAX_MESSAGE_BYTES / 2


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"entries": 1}', '{"entries": [', "[" * 999])
def test_what_is_no_dump_is_refused(text):
    with pytest.raises(ValueError, match=r"\w"):
        native.stall_of_flight_record(text)


@pytest.mark.parametrize("odd", [None, 1.5, "x", [], [[]], {"a": [1]}, [{"a": 1}, 2], 10**30])
def test_a_field_of_another_type_still_gives_json(odd):
    for key in entry(1):
        assert report_of(entry(1, **{key: odd}), odd, ranks=odd)["state"] == "stalled"
