"""The verdicts of `gputrail hangs`, on made-up reports."""

import pytest

from tests.support.stalls import WAITING, Rank, call, done, job, launcher


def verdicts(workspace, view="hangs"):
    rows = workspace.sql(f"select rank, role, reason from {view} order by rank")
    return [role if role == reason else f"{role} {reason}" for _, role, reason in rows]


def test_waits_are_followed_across_groups_and_messages_whatever_the_clocks(workspace):
    groups = {"0": [0, 1, 2, 3], "a": [0, 1], "b": [1, 2]}
    ranks = [Rank(workspace, n, groups, host=f"h{n}", ahead_s=900 * (n % 3)) for n in range(4)]
    ranks[0].stall(call(5, group="a"))
    ranks[1].stall(done(4, group="a"), call(9, group="b"))
    ranks[2].stall(done(8, group="b"), call(3, "recv", peer=3))
    ranks[3].stall(holds_gil=True, collectives=None)
    assert workspace.sql("select role, waits_for, collective from hangs order by rank") == [
        ("waiting", [1], "all_reduce #5 in group a"),
        ("waiting", [2], "all_reduce #9 in group b"),
        ("waiting", [3], "recv from rank 3 in group 0"),
        ("culprit", [], None),
    ]
    culprit = workspace.one("select reason, location, holds_gil from hangs where rank = 3")
    assert culprit == ("stuck", "load (/job/data.py:7)", True)


ODD_RANKS = {
    "stuck": lambda rank: rank.stall(done(6)),
    "stopped": lambda rank: rank.say("stopped"),
    "dead": lambda rank: rank.end(0.1, call(7)),
    "exited": lambda rank: rank.end(0.1, done(6), exit_code=0),
    "different_size": lambda rank: rank.stall(done(6), call(7, size=9)),
    "different_collective": lambda rank: rank.stall(done(6), call(7, "broadcast")),
    "skipped_collective": lambda rank: rank.stall(done(6), call(7, "barrier"), step=41),
    "gpu_stuck": lambda rank: rank.stall(call(5), call(6)),
    "silent": lambda rank: rank.live_until(-30),
}


@pytest.mark.parametrize("reason", ODD_RANKS)
def test_each_fault_is_told_apart(workspace, reason):
    first, odd, last = job(workspace, 3)
    ODD_RANKS[reason](odd)
    for rank in (first, last):
        rank.stall(done(6), call(7))
    assert verdicts(workspace) == ["waiting", f"culprit {reason}", "waiting"]


def test_a_rank_that_stops_in_mid_collective_does_not_get_its_neighbour_blamed(workspace):
    behind, stopped, ahead = job(workspace, 3)
    behind.stall(call(7)), stopped.say("stopped"), ahead.stall(done(7), call(8))
    assert verdicts(workspace) == ["waiting", "culprit stopped", "waiting"]


def test_a_skip_in_a_subgroup_is_told_from_the_ranks_own_habit(workspace):
    ranks = job(workspace, 4, a=[0, 1])
    history = [each for n in (4, 5, 6) for each in (done(n, group="a"), done(n, size=2))]
    ranks[0].stall(*history, call(7, group="a"))
    ranks[1].stall(*history, call(7, size=2))
    for rank in ranks[2:]:
        rank.stall(call(7, size=2))
    assert verdicts(workspace) == ["waiting", "culprit skipped_collective", "waiting", "waiting"]


UNDECIDED = {
    "different_size": ([call(7)], [call(7, size=9)]),
    "different_collective": ([call(7)], [call(7, "barrier")]),
    "cycle": ([done(2, group="a"), call(7)], [done(6), call(3, group="a")]),
    "all_arrived": ([call(7, "all_to_all")], [call(7, "all_to_all", size=9)]),
    "stuck": ([done(7)], [done(7)]),
}


@pytest.mark.parametrize("reason", UNDECIDED)
def test_no_culprit_is_guessed(workspace, reason):
    for rank, calls in zip(job(workspace, 2, a=[0, 1]), UNDECIDED[reason], strict=True):
        rank.stall(*calls).stall(*calls, at_s=320)
    assert verdicts(workspace) == [f"unknown {reason}"] * 2
    assert workspace.one("select bool_and(is_hang) from hangs")


def test_a_rank_behind_a_cycle_only_waits(workspace):
    ranks = job(workspace, 3)
    for rank, peer in zip(ranks, (1, 0, 0), strict=True):
        rank.stall(call(1, "recv", peer=peer))
    assert verdicts(workspace) == ["unknown cycle", "unknown cycle", "waiting"]


def test_a_rank_that_was_not_recorded_or_has_yet_to_report_is_not_blamed(workspace):
    groups = {"0": [0, 1, 2]}
    Rank(workspace, 0, groups).stall(call(7))
    late = Rank(workspace, 1, groups).live_until(5)
    assert verdicts(workspace) == ["waiting", "unknown running", "unknown not_recorded"]
    assert not workspace.one("select bool_or(is_hang) from hangs")
    late.stall(call(7)).stall(call(7), at_s=80)
    assert verdicts(workspace) == ["waiting", "waiting", "unknown not_recorded"]
    assert workspace.one("select bool_and(is_hang) from hangs")


def test_without_collectives_the_stacks_tell_who_waits(workspace):
    for number, rank in enumerate(job(workspace, 3)):
        rank.stall(frames=None if number == 2 else WAITING, collectives=None, groups=[])
    assert verdicts(workspace) == ["waiting", "waiting", "culprit stuck"]


def test_one_process_is_its_own_culprit_until_it_resumes(workspace):
    alone = Rank(workspace, None, {}).stall()
    assert (verdicts(workspace), verdicts(workspace, "past_hangs")) == (["culprit stuck"], [])
    alone.say("resumed", 9)
    assert (verdicts(workspace), verdicts(workspace, "past_hangs")) == ([], ["culprit stuck"])
    assert workspace.one("select duration_ns from past_hangs") == 9 * 10**9


@pytest.mark.parametrize("phase", ["checkpoint", "evaluation"])
def test_a_pause_on_one_rank_has_no_culprit_unless_it_never_ends(workspace, phase):
    first, second = job(workspace, 2)
    first.stall(done(6), phase=phase), second.stall(call(7, "barrier"))
    assert verdicts(workspace) == [f"unknown {phase}", "waiting"]
    first.stall(done(6), phase=phase, is_progressing=True, at_s=500).live_until(700)
    assert verdicts(workspace) == [f"unknown {phase}", "waiting"]
    first.stall(done(6), phase=phase, at_s=1101)
    assert verdicts(workspace) == ["culprit stuck", "waiting"]


def test_a_suspended_job_is_no_hang(workspace):
    for rank in job(workspace, 2):
        rank.say("stopped")
    assert workspace.sql("select role, is_hang from hangs") == [("unknown", False)] * 2


@pytest.mark.parametrize("exit_code", [-9, -2, 0])
def test_the_evidence_outlives_the_job(workspace, exit_code):
    first, second = job(workspace, 2)
    first.stall(done(6)).end(50), second.stall(call(7)).end(50, call(7))
    launcher(workspace, exit_code)
    assert verdicts(workspace) == ["culprit stuck", "waiting"]


def test_a_long_last_save_is_closed_by_a_normal_end(workspace):
    first, second = job(workspace, 2)
    first.stall(done(6)).end(50, done(7)), second.stall(call(7)).end(50, done(7))
    launcher(workspace, 0)
    assert verdicts(workspace) == []


@pytest.mark.parametrize("labels", [{"exit_code": 0}, {}])
def test_one_rank_may_work_on_when_the_others_are_done(workspace, labels):
    first, second = job(workspace, 2)
    first.stall(done(7)), second.end(0.1, done(7), **labels)
    assert verdicts(workspace) == ["unknown stuck", "unknown ended"]
    assert not workspace.one("select bool_or(is_hang) from hangs")


def test_a_restart_moves_the_hang_to_the_past(workspace):
    first, second, third = job(workspace, 3)
    first.stall(done(6)).end(50)
    for rank in (second, third):
        rank.stall(call(7)).end(50, call(7))
    for number in (0, 1):
        Rank(workspace, number, {"0": [0, 1]}, began_s=60)
    assert verdicts(workspace) == []
    assert verdicts(workspace, "past_hangs") == ["culprit stuck", "waiting", "waiting"]


def fail_at_once(workspace):
    """Rank 0 raises, and ranks 1 and 2 end by signals in the same collective."""
    ranks = job(workspace, 3)
    ranks[0].end(0.2, call(7), exception="RuntimeError", exit_code=1)
    for rank in ranks[1:]:
        rank.end(0.1, call(7))


def test_the_launchers_exit_codes_tell_the_killed_rank_from_those_that_it_ended(workspace):
    fail_at_once(workspace)
    launcher(workspace, 1, child_exits="100=1,101=-15,102=-9")
    assert verdicts(workspace) == ["waiting", "waiting", "culprit dead"]
    assert "SIGKILL" in workspace.one("select evidence from hangs where rank = 2")


def test_a_rank_that_stalls_after_its_collective_failed_is_not_stuck(workspace):
    """Flight Recorder calls such a collective finished."""
    slow_to_exit, killed, ended = job(workspace, 3)
    slow_to_exit.stall(done(7)).end(0.2, call(7), exception="RuntimeError", exit_code=1)
    killed.end(0.1, done(6)), ended.end(0.3, done(6))
    launcher(workspace, 1, child_exits="100=1,101=-9,102=-15")
    assert verdicts(workspace) == ["waiting", "culprit dead", "unknown ended"]


def test_a_rank_that_was_ended_with_a_hung_job_before_it_could_report_is_not_blamed(workspace):
    stuck, waiting, late = job(workspace, 3)
    stuck.stall(done(6)).end(6), waiting.stall(call(7)).end(6), late.end(6)
    assert verdicts(workspace) == ["culprit stuck", "waiting", "unknown ended"]


def test_without_exit_codes_two_deaths_are_not_told_apart(workspace):
    fail_at_once(workspace)
    assert verdicts(workspace) == ["waiting", "unknown dead", "unknown dead"]


@pytest.mark.parametrize(
    "record", [{}, {"exit_code": -15}, {"exit_code": 130}, {"exit_code": 1, "terminated": True}]
)
def test_a_job_that_may_restart_or_was_asked_to_end_names_nobody(workspace, record):
    fail_at_once(workspace)
    launcher(workspace, **record)
    assert verdicts(workspace) == []


def test_the_rank_that_aborts_on_a_wrong_size_is_not_the_culprit(workspace):
    ranks = job(workspace, 3)
    ranks[0].end(0.1, call(7))
    for rank, size in [(ranks[1], 9), (ranks[2], 8)]:
        rank.end(0.2, call(7, size=size), exception="RuntimeError", exit_code=1)
    launcher(workspace, 1, child_exits="100=-6")
    assert verdicts(workspace) == ["waiting", "culprit different_size", "waiting"]


@pytest.mark.parametrize(
    "odd",
    [
        {"threads": 3, "groups": "x", "collectives": {"a": 1}, "step": "y", "phase": [1]},
        {"threads": [None, {"is_stepping": True}], "groups": [None, {}], "collectives": [None, {}]},
        {"collectives": [{"is_pending": True, "operation": "all_reduce", "input_sizes": [None]}]},
        {"groups": [{"name": "0", "ranks": [-1, "²", 10**30]}], "step": 2**63 - 1},
    ],
)
def test_a_malformed_report_fails_no_query(workspace, odd):
    first, second = job(workspace, 2)
    first.stall(**odd), second.stall(call(7))
    assert len(verdicts(workspace)) == 2
    workspace.cli("hangs")
