"""Queries over a long time read coarser tiers, and say what the finest rows would."""

import io
import random
import threading
from itertools import pairwise

import pytest

import gputrail
from gputrail.pipeline.maintenance import tiers
from gputrail.pipeline.maintenance.maintainer import THOROUGH, Maintainer
from gputrail.pipeline.maintenance.verify import verify
from gputrail.schemas.models.reports import Format, Selection
from gputrail.schemas.store.rows import COARSE_WINDOW_NS, MINUTE_NS, TIERS, WINDOW_NS
from gputrail.sinks.reports.explain.judged import judging
from gputrail.sinks.reports.step_blocks import step_blocks
from gputrail.sinks.reports.steps import print_steps
from gputrail.sinks.storage.delta import DeltaStore
from gputrail.sinks.web.page import answers, nodes
from gputrail.sinks.web.page.scope import Scope
from tests.support import otlp, ranks
from tests.support.fleet import Recorder

HOUR_NS = COARSE_WINDOW_NS
BEGAN_NS = otlp.EPOCH_NS // HOUR_NS * HOUR_NS


def before_and_after_compaction(workspace, monkeypatch, batches, ask):
    monkeypatch.setattr(tiers, "_WORTH_ADDING_UP", 1)
    for half in batches[::2], batches[1::2]:
        workspace.send(*half)
        workspace.deliver()
    with gputrail.Store(workspace.store) as store:
        assert not any(workspace.store.glob("row_kind=*_minutes"))
        before = ask(store)
        Maintainer(DeltaStore(workspace.store), THOROUGH, threading.Event()).run_round()
        assert verify(DeltaStore(workspace.store)).disagreements == []
        return before, ask(store)


def test_any_time_has_exactly_the_executions_of_its_windows(workspace, monkeypatch):
    chance = random.Random(1)
    events = [
        (rank, BEGAN_NS + chance.randrange(4 * HOUR_NS), chance.randrange(1, 10**6))
        for rank in range(2)
        for _ in range(3000)
    ]
    batches = [
        Recorder(rank=rank).batch(
            *(
                otlp.span("n", length_ns, at_ns, kind="kernel", path=f"p{length_ns % 3}", device=0)
                for own, at_ns, length_ns in events
                if own == rank
            ),
            at_ns=BEGAN_NS + 4 * HOUR_NS,
        )
        for rank in range(2)
    ]
    edges = [0, 1, WINDOW_NS, MINUTE_NS - 1, MINUTE_NS, 95 * WINDOW_NS + 7, HOUR_NS - 1]
    early, late = ([BEGAN_NS + hours * HOUR_NS + edge for edge in edges] for hours in (1, 3))
    times = [
        *zip(early, reversed(late), strict=True),
        *pairwise(early),
        *[(None, None), (None, late[5]), (early[5], None), (0, 2**63 - 1)],
    ]

    def ask(store):
        totals = [
            store.rows(
                "select execution_count, total_time_ns, p50_ns, p99_ns from node_stats_where("
                "rank := 1, since_ns := ?::BIGINT, until_ns := ?::BIGINT)",
                list(time),
            )
            for time in times
        ]
        sides = f"a_since_ns := {early[5]}, a_until_ns := {late[3]}, b_since_ns := {late[3]}"
        diff = store.rows(f"select a_count, b_count, a_total_ns, b_total_ns from diff({sides})")
        scope = Scope(None, None, early[5], late[5])
        page = [answers.over_time(store, scope, answers.overview)]
        page += [answers.over_time(store, scope, nodes.charts, "kernel", "n")]
        return totals, diff, page

    before, after = before_and_after_compaction(workspace, monkeypatch, batches, ask)
    assert before == after
    assert [len(list(workspace.store.glob(f"row_kind={t}/*/*"))) for t in TIERS] == [1, 1, 1, 0]
    for (since_ns, until_ns), found in zip(times, after[0], strict=True):
        lengths = [
            length_ns
            for rank, at_ns, length_ns in events
            if rank == 1
            and (since_ns or 0) - WINDOW_NS < at_ns // WINDOW_NS * WINDOW_NS < (until_ns or 2**63)
        ]
        assert [row[:2] for row in found] == ([(len(lengths), sum(lengths))] if lengths else [])
    cuts = [at_ns // WINDOW_NS * WINDOW_NS for at_ns in (early[5], late[3])]
    counts = [sum(at_ns >= cut for _, at_ns, _ in events) for cut in cuts]
    assert after[1][0][:2] == (counts[0] - counts[1], counts[1])


def test_a_long_jobs_ranks_are_compared_on_the_same_steps_whatever_their_clocks_say(
    workspace, monkeypatch
):
    def extra(rank, step):
        """All ranks have more to do at times, and one alone has for a stretch."""
        return {"forward": 100 * (step // 700 % 2) + 40 * (rank == 5 and 1536 <= step < 1792)}

    batches = list(ranks.job("long", extra, ranks=24, steps=4500, skew_ms=7000))
    middle = Selection(since_ns=ranks.START_NS + 95 * 10**9, until_ns=ranks.START_NS + 635 * 10**9)

    def ask(store):
        latest = io.StringIO()
        print_steps(store, Selection(), False, 3, Format.CSV, latest)
        return (
            store.rows(
                "select rank, verdict, late_in, extra_phase, step_count, first_step, last_step, "
                "late_ns // 1000 from stragglers order by rank"
            ),
            [step_blocks(store, selection, None) for selection in (Selection(), middle)],
            [line.split(",")[4:7:2] for line in latest.getvalue().splitlines()[1:]],
        )

    before, after = before_and_after_compaction(workspace, monkeypatch, batches, ask)
    assert before == after
    [(rows, tier_rows)] = workspace.stored(
        "select count(*), (select count(*) from _step_minutes) from _steps"
    )
    assert rows > 30 * tier_rows
    judged, [(blocks, _), _], latest = after
    [late] = [row for row in judged if row[1] != "on time"]
    assert late[:7] == (5, "late", "a stretch", "forward", 4490, 1536, 1791)
    assert late[7] == pytest.approx(256 * 40_000, rel=0.02)
    assert sum(block.step_count for block in blocks) == 24 * 4400
    assert latest == [["23", str(step)] for step in (4497, 4498, 4499)]


def test_a_gpus_time_is_the_same_by_the_minute(workspace, monkeypatch):
    def extra(rank, step):
        return {"lost": step == 700, "kernels": 900 * (step == 900)}

    since_ns = ranks.START_NS + 100 * 10**9

    def ask(store):
        views = "gpu_timeline", f"steps_where(since_ns := {since_ns})"
        return [store.rows(f"from {view} order by all") for view in views]

    batches = list(ranks.job("gpu", extra, ranks=2, steps=1500, waits="gpu"))
    before, after = before_and_after_compaction(workspace, monkeypatch, batches, ask)
    assert before == after
    figures = f"sum(gpu_busy_ns), count(*) filter (start_ns + duration_ns >= {since_ns})"
    [(busy_ns, later)] = workspace.stored(f"select {figures} from steps")
    assert (len(after[0]), len(after[1])) == (2, later)
    assert sum(row[8] for row in after[0]) == pytest.approx(busy_ns, rel=0.001)


JUDGED = "select rank, verdict, step_count, first_step, last_step from stragglers order by rank"


def test_steps_whose_numbers_begin_again_in_each_epoch_are_not_added_up(workspace, monkeypatch):
    step_row = ranks.step_row

    def in_its_epoch(**row):
        return step_row(**row | {name: row[name] % 50 for name in {"step", "last_step"} & {*row}})

    monkeypatch.setattr(ranks, "step_row", in_its_epoch)
    batches = list(ranks.job("epochs", ranks.slow(1, forward=30), ranks=24, steps=5000))

    def ask(store):
        blocks, _ = step_blocks(store, Selection(), None)
        return store.rows(JUDGED), [block.step_count for block in blocks]

    before, after = before_and_after_compaction(workspace, monkeypatch, batches, ask)
    assert before == after
    assert (after[0][1], after[1]) == ((1, "late", 4000, 10, 49), [24 * 490] * 10)


@pytest.mark.parametrize(
    ("first", "steps", "judged"),
    [(0, 10_001, (9974, 10, 9983)), (10_000, 22_000, (21_952, 10_048, 31_999))],
)
def test_ranks_with_records_of_only_a_part_are_compared_on_whole_blocks(
    workspace, monkeypatch, first, steps, judged
):
    batches = [
        *ranks.job("j", ranks=[0, 1, 2], steps=steps, first_step=lambda rank: first),
        *ranks.job("j", ranks=[3], steps=32_000 if first else 62_000),
    ]
    before, after = before_and_after_compaction(
        workspace, monkeypatch, batches, lambda store: store.rows(JUDGED)
    )
    assert before == after
    assert [row[2:] for row in after] == [judged] * 4


def test_steps_in_an_earlier_minute_were_the_warm_up(workspace, monkeypatch):
    monkeypatch.setattr(ranks, "START_NS", ranks.START_NS // MINUTE_NS * MINUTE_NS)
    batches = list(ranks.job("slow", lambda rank, step: {"forward": 5400}, ranks=2))

    def ask(store):
        with judging(store, Selection(since_ns=ranks.START_NS + MINUTE_NS)) as judged:
            return [process.count for process in judged.processes]

    assert before_and_after_compaction(workspace, monkeypatch, batches, ask) == ([90, 90],) * 2
