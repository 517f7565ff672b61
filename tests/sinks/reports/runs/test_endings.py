"""Which exception and exit code are a run's, from made-up processes."""

import pytest

from tests.sinks.reports.runs.test_grouping import S, T, life
from tests.support import otlp
from tests.support.fleet import Recorder, event

ENDING = "select service, state, exit_code, exception, processes from runs"


def launcher(last_s, code):
    recorder = Recorder("job.sh")
    recorder.resource |= {"gputrail.launch": "a", "gputrail.launcher": True}
    first = recorder.batch(at_ns=T)
    recorder.resource["process.exit.code"] = code
    return first, recorder.batch(state="stopped", at_ns=T + last_s * S)


def only_raises(exception, first_s, last_s):
    recorder = Recorder("python")
    recorder.resource |= {
        "gputrail.launch": "a",
        "error.type": exception,
        "process.exit.code": 1,
        "gputrail.started_ns": T + first_s * S,
        "gputrail.exception_ns": T + last_s * S,
    }
    return recorder.batch(state="stopped", at_ns=T + last_s * S)


def trains(first_s, last_s, **more):
    return life("h0", first_s, last_s, launch="a", **more)


PROBE = "ModuleNotFoundError", 1, 2


@pytest.mark.parametrize(
    ("job", "ending"),
    [
        (lambda: [*launcher(9, 0)], ("job.sh", "succeeded", 0, None, 0)),
        (lambda: [*launcher(9, 0), trains(3, 8)], ("trainer", "succeeded", 0, None, 1)),
        (lambda: [trains(3, 8, **{"process.exit.code": 0})], ("trainer", "succeeded", 0, None, 1)),
        (lambda: [*launcher(9, 3), trains(3, 8)], ("trainer", "failed", 3, None, 1)),
        (lambda: [*launcher(99, -9), trains(0, 98)], ("trainer", "killed", -9, None, 1)),
        (
            lambda: [*launcher(9, 1), only_raises("OSError", 3, 4)],
            ("job.sh", "failed", 1, "OSError", 0),
        ),
    ],
    ids=["alone", "succeeds", "no launcher", "exits", "probes as it runs", "fails early"],
)
def test_a_probe_does_not_say_how_the_run_ended(workspace, job, ending):
    workspace.send(only_raises(*PROBE), *job())
    assert workspace.sql(ENDING) == [ending]


def test_a_rank_that_fails_before_it_records_comes_before_the_agent_that_reports_it(workspace):
    rank, agent = only_raises("ImportError", 2, 3), only_raises("ChildFailedError", 1, 5)
    workspace.send(*launcher(6, 1), rank, agent)
    assert workspace.sql(ENDING) == [("job.sh", "failed", 1, "ImportError", 0)]


def test_raw_copies_that_arrive_after_the_end_change_nothing(workspace):
    recorder = Recorder()
    copy = otlp.message([event("range", "work", start_ns=T, folded=True)], recorder.resource)
    first = recorder.batch(event("range", "work", start_ns=T), at_ns=T + S)
    recorder.resource["process.exit.code"] = 3
    workspace.send(first, recorder.batch(state="stopped", at_ns=T + 2 * S))
    queries = "from runs", "from processes", "from losses", "from node_stats"
    before = [workspace.sql(query) for query in queries]
    workspace.send(copy)
    assert [workspace.sql(query) for query in queries] == before
    assert workspace.stored("select count(*) from spans") == [(2,)]


def test_an_otlp_export_that_is_imported_reads_as_imported(workspace):
    workspace.send(life("h0", 0, 1))
    workspace.cli("export", "otlp", "-o", "run.otlp")
    other = "--store", "other"
    workspace.cli("import", "run.otlp", *other)
    assert [run["state"] for run in workspace.cli_json("runs", *other)] == ["imported"]
