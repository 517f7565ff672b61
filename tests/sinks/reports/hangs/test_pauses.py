"""A pause is not called a hang, on made-up reports."""

import pytest

import gputrail
from gputrail.sinks.reports.hangs import describe_open_hangs
from tests.support.stalls import OWN_CODE, Rank, call, done, job, launcher

KERNEL = [("start", "/x/site-packages/ipykernel/kernelapp.py", 9)]


def is_hang(workspace, view="hangs"):
    return workspace.one(f"select bool_or(is_hang) from {view}")


def told(workspace):
    workspace.deliver()
    with gputrail.Store(workspace.store) as store:
        return [text.splitlines()[0] for _, text in describe_open_hangs(store, "job")]


def wait_for_rank_0(ranks, *times, **more):
    for at_s in times:
        ranks[0].stall(done(6), at_s=at_s, **more), ranks[1].stall(call(7), at_s=at_s, **more)


def test_a_wait_is_told_at_once_and_is_a_hang_only_when_it_has_lasted(workspace):
    ranks = job(workspace, 2)
    wait_for_rank_0(ranks, 5, 40)
    assert told(workspace) == [
        "The job has made no step for 40 s, and waits for rank 0. That may be a pause or a hang."
    ]
    assert not is_hang(workspace)
    assert "a pause or a hang" in " ".join(workspace.cli("explain").stdout.split())
    assert workspace.cli_json("explain") == []
    wait_for_rank_0(ranks, 80)
    assert told(workspace) == ["The job hangs, and the culprit is rank 0."]
    for rank in ranks:
        rank.say("resumed", 90)
    assert (told(workspace), is_hang(workspace, "past_hangs")) == ([], False)
    assert (
        "made no step for 90 s, and waited for rank 0." in workspace.cli("hangs", "--past").stdout
    )


def test_a_hang_must_outlast_the_jobs_earlier_pauses(workspace):
    ranks = job(workspace, 2)
    for rank in ranks:
        rank.stall().say("resumed", 100).step_again(200)
    wait_for_rank_0(ranks, 5, 80)
    assert is_hang(workspace) is False
    wait_for_rank_0(ranks, 160)
    assert is_hang(workspace)


def test_time_in_which_a_rank_worked_does_not_count(workspace):
    ranks = job(workspace, 2)
    ranks[0].stall(done(6), at_s=5, is_progressing=True).stall(at_s=80, is_progressing=True)
    ranks[1].stall(call(7), at_s=5)
    wait_for_rank_0(ranks, 90)
    assert is_hang(workspace) is False


@pytest.mark.parametrize("size", [1, 2])
def test_a_job_in_which_nobody_waits_gets_minutes(workspace, size):
    ranks = job(workspace, size)
    for rank in ranks:
        rank.stall(at_s=5).stall(at_s=160)
    assert (told(workspace), is_hang(workspace)) == ([], False)
    for rank in ranks:
        rank.stall(at_s=320)
    assert "long enough to be taken for a hang" in told(workspace)[0]


@pytest.mark.parametrize(
    ("frames", "reason"),
    [
        (KERNEL, "idle"),
        ([*KERNEL, ("InteractiveShell.run_code", "/x/s.py", 1), *OWN_CODE], "stuck"),
    ],
)
def test_a_notebook_hangs_only_inside_a_cell(workspace, frames, reason):
    Rank(workspace, None, {}).stall(frames=frames).stall(frames=frames, at_s=3000)
    assert workspace.one("select reason, is_hang from hangs") == (reason, reason == "stuck")


@pytest.mark.parametrize(
    ("function", "file", "words"),
    [
        ("init_process_group", "/x/torch/distributed/distributed_c10d.py", "cannot be told"),
        ("_MultiProcessingDataLoaderIter._get_data", "/x/dataloader.py", "DataLoader's workers"),
    ],
)
def test_a_wait_inside_pytorch_is_named(workspace, function, file, words):
    Rank(workspace, None, {}).stall(frames=[*OWN_CODE, (function, file, 1)])
    assert words in workspace.one("select evidence from hangs")


def test_a_suspended_process_is_no_culprit(workspace):
    Rank(workspace, None, {}).say("stopped")
    assert workspace.one("select role, is_hang from hangs") == ("unknown", False)


def test_a_job_that_ends_well_with_a_collective_unawaited_has_no_hang(workspace):
    ranks = job(workspace, 2)
    wait_for_rank_0(ranks, 5, 80)
    for rank in ranks:
        rank.end(90, call(8), exit_code=0)
    launcher(workspace, 0)
    assert workspace.sql("from hangs") == []


@pytest.mark.parametrize(("last", "expected"), [(done(7), False), (call(7), True)])
def test_a_job_that_fails_after_a_pause_hung_only_if_the_wait_never_ended(
    workspace, last, expected
):
    ranks = job(workspace, 2)
    wait_for_rank_0(ranks, 5)
    ranks[0].end(9, done(6), exit_code=1), ranks[1].end(9, last, exit_code=1)
    launcher(workspace, 1)
    assert is_hang(workspace) is expected
    assert ("It never went on." in workspace.cli("hangs").stdout) is expected


@pytest.mark.parametrize("first", [0, 1])
def test_no_rank_is_named_while_the_ends_arrive_after_the_last_barrier(workspace, first):
    ranks = job(workspace, 3)
    for at_s in (5, 160):
        ranks[0].stall(done(6), at_s=at_s, phase="checkpoint")
        for rank in ranks[1:]:
            rank.stall(done(6), call(7, "barrier"), at_s=at_s)
    ranks[first].end(200, done(6), done(7, "barrier"), exit_code=0)
    assert workspace.one("select count(*) from hangs where is_hang or role = 'culprit'") == 0


def test_a_rank_that_exits_without_the_last_barrier_is_named(workspace):
    ranks = job(workspace, 2)
    wait_for_rank_0(ranks, 5)
    ranks[0].end(8, done(6), exit_code=0)
    assert workspace.one("select rank, reason from hangs where role = 'culprit'") == (0, "exited")
