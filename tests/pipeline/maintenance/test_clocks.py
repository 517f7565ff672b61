"""Expiry under clocks that jump or disagree."""

import json
import time
from dataclasses import replace

import pytest

from gputrail.pipeline.maintenance.maintainer import BRIEF, STEADY, THOROUGH
from gputrail.schemas.config.retention import DAY_NS
from tests.support.fleet import Recorder

# The raw spans, of which each commit has four, the windows of totals, and those that are hours.
KEPT = """select (select count(*) from spans), count(*), count(window_length_ns > 1e10 or null)
    from node_windows where name = 'step'"""

BY_DEFAULT = replace(THOROUGH, trusts_clock=False)
EFFORTS = {"brief": replace(BRIEF, seconds=60), "steady": STEADY, "asked for": BY_DEFAULT}


def record_and_maintain(history, effort=STEADY):
    history.run(Recorder())
    history.maintain(effort)


def spans_kept(history):
    return history.sql(KEPT)[0][0]


@pytest.mark.parametrize("effort", EFFORTS)
def test_a_store_that_is_opened_monthly_expires_what_is_over_30_days_old(history, effort):
    for month in range(1, 4):
        record_and_maintain(history, EFFORTS[effort])
        assert history.sql(KEPT) == [(4, month, month - 1)]
        history.wait(days=31)


@pytest.mark.parametrize("days", [365, 3650, -3650])
def test_a_jump_of_this_hosts_clock_takes_nothing_and_ages_go_on_after_it(history, days):
    record_and_maintain(history)
    history.wait(days=20), history.maintain(STEADY)
    history.wait(days=days)
    record_and_maintain(history)
    assert spans_kept(history) == 8
    for kept in (8, 4):
        history.wait(days=6)
        history.maintain(BY_DEFAULT)
        assert spans_kept(history) == kept


@pytest.mark.parametrize("days", [3650, -365])
def test_what_a_wrong_clock_wrote_is_kept_for_its_time_and_no_longer(history, days):
    record_and_maintain(history)
    history.wait(days=31)
    history.wait(days=days), history.run(Recorder()), history.wait(days=-days)
    for wait_days, kept in [(0, 4), (29, 4), (2, 0)]:
        history.wait(days=wait_days)
        history.maintain(BY_DEFAULT)
        assert spans_kept(history) == kept


def test_a_last_commit_that_was_staged_during_a_round_does_not_expire_an_archive(history):
    record_and_maintain(history)
    history.wait(seconds=-3)
    history.ingest(history.batch(Recorder()))
    history.wait(days=100)
    history.maintain(STEADY)
    assert spans_kept(history) == 8


def test_time_passes_while_hosts_with_different_clocks_take_turns(history):
    history.keep(keep_spans="2h")
    record_and_maintain(history)
    for kept in (4, 0):  # after 80 minutes, and after 160
        for days in [3650.3, -3650.3] * 4:
            history.wait(days=days, seconds=600)
            history.maintain(BY_DEFAULT)
        assert spans_kept(history) == kept


@pytest.mark.parametrize(("days", "kept"), [(29, 4), (31, 0), (3650, 4)])
def test_a_store_with_only_the_first_releases_record_goes_by_the_same_rule(history, days, kept):
    history.now_ns = int((time.time() + 60) * 1e9)  # the real clock dated the store's creation
    history.run(Recorder())
    uncounted = {file.arrived_ns: 100 * DAY_NS for file in history.files()}
    record = json.dumps({"seen_ns": history.now_ns, "uncounted": uncounted})
    history.store.backend.write("_maintenance/ages.json", record.encode())
    history.wait(days=days)
    history.maintain(BY_DEFAULT)
    assert spans_kept(history) == kept


@pytest.mark.heavy
def test_maintain_says_what_it_spared_and_can_be_told_to_trust_the_clock(history):
    record_and_maintain(history)
    history.wait(days=1000)
    assert "add --trust-clock" in history.workspace.cli("maintain").stdout
    assert history.sql(KEPT) == [(4, 1, 0)]
    assert "--trust-clock" not in history.workspace.cli("maintain", "--trust-clock").stdout
    assert history.sql(KEPT) == [(0, 0, 0)]
