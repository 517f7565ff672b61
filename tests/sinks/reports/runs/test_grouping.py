"""Which processes are one run, from made-up recorders whose times and labels can be chosen."""

import time
import uuid
from unittest import mock

import pytest

import gputrail
from gputrail.schemas.errors import QueryError
from gputrail.sinks.reports.runs import find_run
from tests.support import otlp
from tests.support.fleet import Recorder, event
from tests.support.traces import event as trace_event
from tests.support.traces import import_traces, write

S = 10**9
T = 1_700_000_000 * S


def life(name, first_s, last_s, rank=None, meets=None, launch=True, state="stopped", **more):
    """A process's one batch. Its host is `name`, by which the tests know it."""
    recorder = Recorder(host=name, rank=rank)
    if launch:
        recorder.resource["gputrail.launch"] = uuid.uuid4().hex if launch is True else launch
    if meets:
        recorder.resource["gputrail.rendezvous"] = meets
    recorder.resource |= more
    work = event("range", "work", start_ns=T + first_s * S)
    return recorder.batch(work, state=state, at_ns=T + last_s * S)


def groups(workspace, *batches):
    workspace.send(*batches)
    found = workspace.sql("select string_agg(host, ' ' order by host) from processes group by run")
    assert workspace.stored("select count(*) from runs") == [(len(found),)]
    return sorted(hosts for (hosts,) in found)


def test_launches_at_one_rendezvous_are_one_run_until_a_seat_is_taken_again(workspace):
    assert groups(
        workspace,
        life("a0", 0, 10, meets="x/0"),
        life("a1", 1, 60, meets="x/1"),  # it hangs on into the next launch
        life("b1", 11, 20, meets="x/1"),
        life("b0", 12, 20, meets="x/0"),
        life("c0", 21, 30, meets="x/0"),
        life("c1", 22, 30, meets="x/1"),
        life("other0", 0, 30, meets="y/0"),
        life("other1", 0, 30, meets="y/1"),
    ) == ["a0 a1", "b0 b1", "c0 c1", "other0 other1"]


def test_a_rank_that_never_started_is_not_made_up_from_the_next_launch(workspace):
    assert groups(
        workspace,
        life("a0", 0, 10, meets="x/0"),
        life("b1", 15, 30, meets="x/1"),
        life("b0", 16, 30, meets="x/0"),
        life("c2", 4000, 4001, meets="x/2"),
    ) == ["a0", "b0 b1", "c2"]


def test_short_ranks_need_not_overlap(workspace):
    ranks = [life(f"r{rank}", rank * 5, rank * 5 + 1, meets=f"x/{rank}") for rank in range(3)]
    assert groups(workspace, *ranks) == ["r0 r1 r2"]


def test_hosts_join_with_all_their_processes_whatever_those_meet_at_later(workspace):
    assert groups(
        workspace,
        life("a", 0, 50, launch="one"),
        life("a0", 2, 20, 0, "x/0", "one"),
        life("a0-worker", 3, 20, 0, "x/0", "one"),
        life("a0-restarted", 21, 50, 0, "y/0", "one"),
        life("b1", 2, 20, 1, "x/1", "two"),
        life("b1-restarted", 21, 50, 1, "y/1", "two"),
    ) == ["a a0 a0-restarted a0-worker b1 b1-restarted"]


def test_with_no_launcher_only_different_ranks_of_one_version_join(workspace):
    assert groups(
        workspace,
        life("plain1", 0, 10),
        life("plain2", 0, 10),
        life("a0", 0, 10, 0),
        life("a1", 1, 10, 1),
        life("b0", 5, 10, 0),
        life("v2", 1, 10, 2, **{"service.version": "v2"}),
    ) == ["a0 a1", "b0", "plain1", "plain2", "v2"]


def test_senders_that_name_no_launch_go_by_labels_and_time(workspace):
    assert groups(
        workspace,
        life("a", 0, 20, launch=None),
        life("a0", 1, 19, 0, launch=None),
        life("a0-worker", 2, 5, 0, launch=None),
        life("a1", 1, 19, 1, launch=None),
        life("b", 21, 40, launch=None),
        life("b0", 22, 39, 0, launch=None),
        life("b1", 22, 39, 1, launch=None),
        life("other", 0, 40, launch=None, **{"service.name": "other"}),
    ) == ["a a0 a0-worker a1", "b b0 b1", "other"]


def test_ids_stay_through_maintenance(workspace):
    for rank in range(3):
        workspace.send(life("h", rank, 9, rank, f"x/{rank}"), life("g", 0, 9, launch=None))
        before = workspace.sql("from runs order by run")
    workspace.cli("maintain", "--delete-now")
    assert workspace.stored("from runs order by run") == before


def test_a_run_is_found_by_its_id_or_a_unique_start_of_it(workspace):
    workspace.send(*(life("h", 0, 1, **{"gputrail.run": run}) for run in ("ab", "abc", "x%'")))
    workspace.deliver()
    with gputrail.Store(workspace.store) as store:
        assert [find_run(store, typed) for typed in ("ab", "abc", "x")] == ["ab", "abc", "x%'"]
        for typed, says in [("a", "2 runs' ids"), ("%", "no run's id"), ("", "needs a run's id")]:
            with pytest.raises(QueryError, match=says):
                find_run(store, typed)


def test_a_host_that_goes_silent_does_not_run_for_ever(workspace):
    clock = time.time_ns
    for service, quiet_s in [("under pressure", 90), ("gone", 600)]:
        workspace.send(life("h", 0, 1, state="running", **{"service.name": service}))
        with mock.patch("time.time_ns", side_effect=lambda s=quiet_s: clock() - s * S):
            workspace.deliver()
    workspace.send(otlp.message([otlp.span("old", start_ns=T)]))
    assert dict(workspace.sql("select service, state from runs")) == {
        "under pressure": "running",
        "gone": "silent",
        "other": "silent",
    }


def test_the_ranks_files_of_an_import_are_one_run(workspace):
    def trace(folder, name, rank=None):
        (workspace.folder / folder).mkdir(exist_ok=True)
        content = {"traceEvents": [trace_event("cpu_op", f"{folder}/{name}", 0, 5)]}
        content |= {} if rank is None else {"distributedInfo": {"rank": rank}}
        write(workspace.folder / folder / f"{name}.json", content)

    trace("first/", "a", 0), trace("first-node2", "b", 1)
    trace("second", "a", 0), trace("second", "b", 1)
    trace("alone", "x"), trace("alone", "y")
    for folder in ("first", "first-node2", "second", "alone"):
        import_traces(workspace.folder / folder, version="v")
    assert workspace.stored("select ranks, state from runs order by ranks") == [
        (ranks, "imported") for ranks in (1, 1, 2, 2)
    ]
    names = "select list(name order by name) from spans join processes using (process) group by run"
    assert (["second/a", "second/b"],) in workspace.stored(names)
