"""A report with no rows says what there is instead."""

import pytest

from gputrail.schemas.errors import ExportError, QueryError
from tests.support.fleet import Recorder, event


def marks(recorder, steps):
    return recorder.batch(*(event("marker", "step", 0, step=step) for step in steps))


def test_a_job_with_only_markers_has_steps_and_is_told_what_to_add(workspace, command):
    marking, other = Recorder("marking"), Recorder("other")
    for steps in (range(1, 50), range(49, 100), [200]):
        work = other.batch(event("range", "work", step=0), event("marker", "step", 0, step=1))
        workspace.send(work, marks(marking, steps))
        workspace.deliver()
    for _ in range(2):
        assert dict(workspace.stored("select service, steps from runs")) == {
            "marking": 100,
            "other": 1,
        }
        workspace.cli("maintain")
    assert workspace.stored("select max(batch_count) from _batches") == [(3,)]
    for flags in ([], ["--tree"]):
        said = command("top", "--service", "marking", *flags).err
        assert ("101 of kind marker" in said, "gputrail.range()" in said) == (True, True)
    assert "of these kinds: range" in command("top", "--kind", "kernel").err
    with pytest.raises(ExportError, match="The steps go from 1 to 200"):
        command("export", "perfetto", "--service", "marking", "--steps", 700)


def test_a_run_that_recorded_nothing_is_not_an_empty_store(workspace, command):
    idle, busy = Recorder(), Recorder()
    idle.resource["gputrail.run"], busy.resource["gputrail.run"] = "idle", "busy"
    workspace.send(idle.batch(), busy.batch(event("range", "work")))
    assert "This run has recorded no events" in command("top", "--run", "idle").err
    with pytest.raises(QueryError, match="This run has recorded no events"):
        command("diff", "busy", "idle")
