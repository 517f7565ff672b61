"""Tiers only make queries quick: their answers never depend on which of them exist."""

import pyarrow as pa
import pytest

from gputrail.pipeline.maintenance import tiers
from gputrail.pipeline.maintenance.maintainer import STEADY
from gputrail.schemas.store.rows import TIERS, RowKind
from gputrail.sinks.storage.data_files import Layout
from gputrail.sinks.storage.file_names import file_id
from gputrail.sinks.storage.space import Space
from gputrail.sinks.storage.staging import Staging
from tests.pipeline.maintenance.test_damage import change, cut_short, flip_a_bit
from tests.support import otlp
from tests.support.fleet import Recorder

NODE_TIERS = RowKind.NODE_MINUTES, RowKind.NODE_HOURS, RowKind.NODE_TOTALS
FROM_ROLLUPS = "node_stats_where(since_ns := 0)"
VIEWS = "node_stats", FROM_ROLLUPS, "node_stats_where(rank := 1)", "losses"


@pytest.fixture
def added_up(history, monkeypatch):
    """Three processes of two versions, whose rollups have been merged and added up."""
    monkeypatch.setattr(tiers, "_WORTH_ADDING_UP", 10)
    history.recorders = Recorder(rank=0), Recorder(rank=1), Recorder(version="v2")
    history.run(*history.recorders, commits=5)
    history.before = history.answers(*VIEWS)
    history.maintain()
    return history


def executions(history):
    [both] = history.sql(
        f"select sum(execution_count), (select sum(execution_count) from {FROM_ROLLUPS}) "
        "from node_stats"
    )
    return both


def test_node_stats_reads_them_in_place_of_the_rollups_and_says_the_same(added_up):
    [totals], [rollups] = added_up.files("node_totals"), added_up.files("rollups")
    assert totals.rows == 6 < rollups.rows
    assert added_up.sql("select count(*) from _node_totals") == [(6,)]
    assert (added_up.answers(*VIEWS), added_up.faults()) == (added_up.before, [])


def test_later_rollups_count_once_before_and_after_they_are_merged_in(added_up):
    [old] = added_up.files("node_totals")
    added_up.run(*added_up.recorders, commits=5)
    before = added_up.answers(*VIEWS)
    assert executions(added_up) == (90, 90)
    added_up.maintain()
    [new] = added_up.files("node_totals")
    assert new != old
    assert (added_up.answers(*VIEWS), added_up.faults()) == (before, [])


def test_they_follow_their_rollups_to_the_hour_and_out_of_the_store(added_up, monkeypatch):
    monkeypatch.setattr(tiers, "_WORTH_ADDING_UP", 1)
    added_up.wait(days=20), added_up.maintain()
    assert [file.layout for file in added_up.files("rollups")] == [Layout.HOURLY]
    assert [len(added_up.files(tier)) for tier in NODE_TIERS] == [0, 0, 1]
    assert added_up.answers("node_stats") == {"node_stats": added_up.before["node_stats"]}
    added_up.wait(days=500), added_up.maintain()
    assert added_up.files("node_totals") == added_up.sql("from node_stats") == []


def test_they_count_for_nothing_once_a_writer_that_does_not_know_them_has_replaced_the_rollups(
    added_up,
):
    [rollups], [left_over] = added_up.files("rollups"), added_up.files("node_totals")
    with Staging(added_up.folder, rollups.arrived_ns, Layout.SORTED) as staging:
        staging.write(RowKind.ROLLUPS, pa.concat_tables(rollups.row_groups()))
        assert added_up.store.commit(staging, {}, lambda: True, [rollups])
    assert executions(added_up) == (45, 45)
    added_up.maintain(STEADY)
    [new] = added_up.files("node_totals")
    assert (new != left_over, executions(added_up)) == (True, (45, 45))


@pytest.mark.parametrize("tier", NODE_TIERS)
@pytest.mark.parametrize("spoil", [cut_short, flip_a_bit, lambda file: file.path.unlink()])
def test_a_damaged_or_missing_one_is_made_anew_and_is_no_loss(added_up, caplog, spoil, tier):
    spoil(spoiled := added_up.files(tier)[0])
    if not spoiled.path.exists():
        assert added_up.answers(*VIEWS) == added_up.before
    added_up.maintain()
    assert spoiled.path.name in caplog.text
    [new] = added_up.files(tier)
    assert (new != spoiled, added_up.answers(*VIEWS)) == (True, added_up.before)


def test_minutes_and_hours_count_towards_the_size_cap_but_push_no_total_out(added_up):
    files = added_up.files()
    space, bare = Space.of(files, None), Space.of([f for f in files if f.kind not in TIERS], None)
    assert space.size == sum(f.size_bytes for f in files if f.kind != "node_totals") > bare.size
    assert space.totals == bare.totals


def test_a_total_that_just_fits_stays_a_number(history, monkeypatch):
    monkeypatch.setattr(tiers, "_WORTH_ADDING_UP", 1)
    for host in "abc":
        history.ingest(otlp.message([otlp.span("n", (2**63 - 2) // 3, 1)], {"host.name": host}))
    history.maintain()
    assert history.sql("select count(*), sum(total_time_ns) from _node_totals") == [(1, 2**63 - 2)]


def test_they_go_with_damaged_rollups(added_up):
    cut_short(added_up.files("rollups")[0])
    added_up.maintain()
    assert added_up.files("node_totals") == added_up.sql("from node_stats") == []


@pytest.mark.parametrize("tier", NODE_TIERS)
def test_verify_fails_if_they_differ_from_their_rollups(added_up, tier):
    [rollups], [totals] = added_up.files("rollups"), added_up.files(tier)
    of = file_id(rollups.relative)
    with Staging(added_up.folder, rollups.arrived_ns, Layout.SORTED, of) as staging:
        rows = pa.concat_tables(totals.row_groups())
        staging.write(tier, change("total_time_ns", 1)(rows))
        assert added_up.store.commit(staging, {}, lambda: True, [totals])
    assert added_up.faults()[0] == f"1 of the store's {tier} differ from its {TIERS[tier]}"
