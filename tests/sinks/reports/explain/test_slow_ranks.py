"""Waiting for other ranks is put down to the rank that is waited for, once."""

import random

import pytest

from tests.sinks.reports.explain.runs import explained
from tests.support.ranks import job, slow

_UNLUCKY = random.Random(1).choices(range(4), k=100)


def found(workspace, **selection):
    answer = explained(workspace, **selection)
    return [(f.cause, f.ranks, round(f.share, 1)) for f in answer.findings], answer.unknowns


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, []),
        ({"extra": slow(2, forward=100), "waits": "other"}, [("slow_rank", [2], 0.5)]),
        ({"extra": slow(1, data=100), "waits": "data"}, [("data_loading", [1], 0.5)]),
        (
            {"extra": slow(0, checkpoint=1000, when=lambda s: s % 10 == 0), "waits": "checkpoint"},
            [("checkpoint", [0], 0.5)],
        ),
        (
            {"extra": lambda rank, step: {"forward": 100 * (rank == _UNLUCKY[step])}},
            [("slow_rank", [0, 1, 2, 3], 0.5)],
        ),
        ({"exchange_ms": 100}, [("exposed_communication", [0, 1, 2, 3], 0.5)]),
    ],
    ids=["even", "forward", "data", "checkpoint", "moving", "exchange"],
)
def test_a_wait_is_counted_once_and_not_on_the_ranks_that_wait(workspace, options, expected):
    workspace.send(*job("job", **options))
    assert found(workspace) == (expected, [])


def test_a_rank_that_waits_in_kernels_is_told_for_which_rank_it_waits(workspace):
    workspace.send(*job("job", slow(1, kernels=100), waits="gpu"))
    assert found(workspace, rank=3) == ([("slow_rank", [1], 0.5)], [])
    assert explained(workspace).findings[0].location == "forward/mlp"


def test_ranks_that_are_late_in_the_same_steps_cost_that_time_once(workspace):
    more = {1: {"data": 100}, 2: {"forward": 100}}
    workspace.send(*job("job", lambda rank, _: more.get(rank, {}), ranks=5))
    answer = explained(workspace)
    assert [finding.cause for finding in answer.findings] == ["data_loading"]
    assert any("still wait for rank 2" in note for note in answer.notes)


def test_a_late_ranks_wait_for_anothers_checkpoints_is_not_communication(workspace):
    def extra(rank, step):
        return {0: {"checkpoint": 1500 * (step % 10 == 0)}, 2: {"forward": 100}}.get(rank, {})

    workspace.send(*job("job", extra))
    assert {cause for cause, *_ in found(workspace)[0]} == {"checkpoint", "slow_rank"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"extra": slow(1, 2, 3, forward=100)}, "Most ranks are behind rank 0"),
        ({"extra": slow(0, 1, 2, 3, call="nccl:all_reduce")}, "some waits are not seen"),
    ],
    ids=["most are slow", "unseen waits"],
)
def test_there_is_no_all_clear_where_a_late_rank_could_hide(workspace, options, words):
    workspace.send(*job("job", **options))
    findings, [unknown] = found(workspace)
    assert not findings
    assert words in unknown
