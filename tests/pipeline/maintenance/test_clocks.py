"""Expiry under clocks that jump or disagree."""

from dataclasses import replace

import pytest

from gputrail.pipeline.maintenance.ages import Ages
from gputrail.pipeline.maintenance.maintainer import BRIEF, STEADY, THOROUGH
from gputrail.schemas.config.retention import DAY_NS, NEW_STORE, Retention
from gputrail.sinks.storage.data_files import DataFile, Layout
from tests.support.fleet import Recorder

KEPT = """select (select count(*) from spans), count(*), count(window_length_ns > 1e10 or null)
    from node_windows where name = 'step'"""


@pytest.mark.parametrize("effort", [BRIEF, STEADY, replace(THOROUGH, trusts_clock=False)])
def test_a_jump_forward_takes_nothing(history, effort):
    history.run(Recorder()), history.maintain(effort)
    history.wait(days=3650)
    history.run(Recorder()), history.maintain(effort), history.maintain(effort)
    assert history.sql(KEPT) == [(8, 2, 0)]


def test_what_a_slow_clock_wrote_is_kept_and_all_goes_in_its_time(history):
    history.keep(keep_spans="10h")
    history.run(Recorder()), history.maintain(STEADY)
    history.wait(days=-3650), history.run(Recorder()), history.wait(days=3650)
    for _ in range(10):
        history.maintain(STEADY), history.wait(seconds=3500)
    assert history.sql(KEPT) == [(8, 2, 0)]
    for _ in range(2):
        history.maintain(STEADY), history.wait(seconds=3500)
    history.run(Recorder()), history.maintain(STEADY)
    assert history.sql(KEPT) == [(4, 3, 0)]


def age_days(folder, *days):
    """Of a file of day 1000, after a round on each of these days."""
    (folder / "_maintenance").mkdir(exist_ok=True)
    files = [DataFile(folder, "f", "spans", 1, 1, 1000 * DAY_NS, Layout.SORTED)]
    for day in days:
        (file,) = Ages(folder).dated(
            files, Retention.of(NEW_STORE), day * DAY_NS, trust_clock=False
        )
    return day - file.aged_from_ns // DAY_NS


@pytest.mark.parametrize(
    ("days", "age"),
    [
        (range(1000, 1031, 3), 30),
        ([1000, 1365, 1366], 4),
        ([1000, 1365, 1001, 1002], 1),  # the step back takes away what the jump gave
        ([1000, *[1002, 1365, 1000] * 50, 1365], 3),
        ([1000, *[5, 1001] * 50], 0),
        ([2000], 0),
    ],
    ids=["steady", "jump", "put right", "hosts ahead", "a host behind", "no record"],
)
def test_no_order_of_clocks_ages_a_file_by_more_than_a_step(tmp_path, days, age):
    assert age_days(tmp_path, *days) == age


@pytest.mark.heavy
def test_maintain_says_what_it_spared_and_can_be_told_to_trust_the_clock(history):
    history.wait(days=-1000), history.run(Recorder()), history.maintain(STEADY)
    assert "add --trust-clock" in history.workspace.cli("maintain").stdout
    assert history.sql(KEPT) == [(4, 1, 0)]
    assert "--trust-clock" not in history.workspace.cli("maintain", "--trust-clock").stdout
    assert history.sql(KEPT) == [(0, 0, 0)]
