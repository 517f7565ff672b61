"""Past the event budget the timeline thins, and the statistics stay exact."""

import pytest

from gputrail.pipeline.source import Message
from gputrail.pipeline.stages.decode import decode
from gputrail.schemas.store.rows import BUCKETS_PER_DOUBLING

JOB = """
    gputrail.start("job")
    for step in range(int(os.getenv("STEPS", 3000))):
        gputrail.step()
        with gputrail.range("step"):
            for layer in range(4):
                with gputrail.range("layer", flops=5, cache_misses=2, device=layer % 2):
                    gputrail.register_allocation(1, 10 + step % 7) if layer == 0 else None
            try:
                with gputrail.range("fails/often"):
                    1 / (step % 3)
            except ZeroDivisionError:
                pass
        if step % 100 == 0:
            time.sleep(float(os.getenv("PAUSE", 0)))
"""
TOTALS = """
    select name, execution_count, flops, cache_misses, error_count, memory_allocated, peak_memory
    from node_stats order by name
"""
ALLOCATED = sum(10 + step % 7 for step in range(3000))
EXACT = [
    ("fails/often", 3000, None, None, 1000, 0, 0),
    ("layer", 12_000, 60_000, 24_000, 0, ALLOCATED, 16),
    ("step", 3000, None, None, 0, ALLOCATED, 16),
]


def test_totals_are_exact_though_most_executions_are_folded(workspace):
    workspace.python(JOB, GPUTRAIL_EVENT_BUDGET="500")
    assert workspace.sql(TOTALS) == EXACT
    raw = workspace.one("select count(*) from spans where kind = 'range'")
    assert 1000 <= raw < 9000
    assert workspace.one("select sum(execution_count) from folded") == 18_000 - raw
    assert workspace.one("select events_stored, events_folded from processes") == (
        21_000,
        18_000 - raw,
    )
    assert workspace.one("select count(*) from spans where kind = 'alloc'") == 3000
    assert workspace.sql("from losses") == []
    assert workspace.sql(
        "select path, device, sum(execution_count) from node_windows group by all order by all"
    ) == [
        ("step", None, 3000),
        ("step/fails\\/often", None, 3000),
        ("step/layer", 0, 6000),
        ("step/layer", 1, 6000),
    ]
    runs = "select unnest(steps) as run from _rollups"
    steps = f"select unnest(range(run.first, run.last + 1)) as step from ({runs})"
    assert workspace.one(f"select count(distinct step) from ({steps})") == 3000
    # Self time adds up to the roots' time only if no execution's is missing.
    assert workspace.one("select sum(self_time_ns) from node_stats") == workspace.one(
        "select total_time_ns from node_stats where name = 'step'"
    )


@pytest.mark.parametrize("budget", ["0", ""])
def test_nothing_is_folded_within_the_budget(workspace, budget):
    workspace.python(JOB, GPUTRAIL_EVENT_BUDGET=budget)
    assert workspace.sql(TOTALS) == EXACT
    assert workspace.sql("from folded") == []


def test_a_summary_has_the_figures_that_its_executions_would_have_given(workspace):
    """A trigger brings back each folded execution, so the two can be compared."""
    # A slow range's capture reaches back to its start, however long this machine takes.
    opening = """
    gputrail.start("job")
    gputrail.trigger_when_slow("job", None, seconds=1e-6)
    gputrail.push_range("job")
"""
    job = JOB.replace('\n    gputrail.start("job")\n', opening) + "    gputrail.pop_range()"
    workspace.python(job, GPUTRAIL_EVENT_BUDGET="10", STEPS="900")
    assert workspace.one("select sum(execution_count) from folded") > 5000
    assert workspace.one("select count(*) from spans where folded") == workspace.one(
        "select sum(execution_count) from folded"
    )
    assert workspace.sql(
        "select path, device, sum(execution_count), sum(total_time_ns), min(min_time_ns),"
        " max(max_time_ns), sum(self_time_ns), min(first_step), max(last_step), min(start_ns),"
        " max(end_ns) from folded group by all order by all"
    ) == workspace.sql(
        "select path, device, count(*), sum(duration_ns), min(duration_ns), max(duration_ns),"
        " sum(self_ns), min(step), max(step), min(start_ns), max(start_ns + duration_ns)"
        " from spans where folded group by all order by all"
    )
    assert workspace.sql(
        "select name, cell.bucket, sum(cell.count) from (select name, unnest(histogram) cell"
        " from _rollups) group by all order by all"
    ) == workspace.sql(
        f"select name, ceil(log2(duration_ns) * {BUCKETS_PER_DOUBLING}), count(*) from spans"
        " where kind = 'range' group by all order by all"
    )
    assert workspace.one(
        "select count(*), count(distinct child.span_id) from spans child join spans parent"
        " on (child.trace_id, child.parent_span_id, child.step)"
        " = (parent.trace_id, parent.span_id, parent.step) where parent.name = 'step'"
    ) == (4500, 4500)


def test_whole_steps_and_each_nodes_slowest_stay_raw(workspace):
    workspace.python(JOB, GPUTRAIL_EVENT_BUDGET="2000", PAUSE="0.06", STEPS="6000")
    sizes = workspace.sql(
        "select step, count(*) from spans where kind = 'range' group by 1 order by 1"
    )
    whole = [step for step, size in sizes if size == 6]
    assert {4096, 4097} <= set(whole), "raw steps come back at a round number, as on every rank"
    assert len(whole) < 6000
    crumbs = sum(size for _, size in sizes if size != 6)
    assert crumbs <= workspace.one("select count(*) from folded") + 4
    assert workspace.sql("select name, max_time_ns from node_stats order by 1") == workspace.sql(
        "select name, max(duration_ns) from spans where kind = 'range' group by 1 order by 1"
    )


def test_one_endless_range_or_step_does_not_escape_the_budget(workspace):
    workspace.python(
        """
        gputrail.start(), gputrail.step()
        with gputrail.range("main"):
            for _ in range(100_000):
                with gputrail.range("inner"): pass
        """,
        GPUTRAIL_EVENT_BUDGET="100",
    )
    assert workspace.one("select sum(execution_count) from node_stats") == 100_001
    assert workspace.paths()["main"] == 1
    assert workspace.paths()["main/inner"] < 5000


def test_thousands_of_nodes_fold_too(workspace):
    workspace.python(
        """
        gputrail.start()
        names = [f"node {n} " + "x" * 150 for n in range(6000)]
        for _ in range(40):
            for name in names:
                with gputrail.range(name): pass
            time.sleep(0.005)
        """,
        GPUTRAIL_EVENT_BUDGET="100",
    )
    assert max(batch.stat().st_size for batch in workspace.batches()) <= 1_000_000
    stored, lost = workspace.one(
        "select sum(execution_count), (select coalesce(sum(events), 0) from losses) from node_stats"
    )
    assert stored + lost == 240_000
    assert workspace.one("select count(*) from spans") < 60_000


def test_summaries_that_were_only_in_a_checkpoint_survive_a_kill(workspace):
    workspace.python(
        """
        gputrail.start()
        for round in range(20):
            for _ in range(2000):
                with gputrail.range("folded", flops=1): pass
            for _ in range(100):
                gputrail.message("x" * 4000)  # these fill batches, which makes checkpoints
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
        """,
        expect=-9,
        GPUTRAIL_EVENT_BUDGET="10",
    )
    assert workspace.one("select sum(execution_count) from folded") > 0
    stored, lost = workspace.one(
        "select events_stored, (select coalesce(sum(events), 0) from losses) from processes"
    )
    assert stored + lost == 42_000
    count, flops = workspace.one("select execution_count, flops from node_stats")
    assert (
        count
        == flops
        == stored - workspace.one("select count(*) from spans where kind = 'message'")
    )


def test_a_batch_of_summaries_counts_once_and_its_absence_is_a_gap(workspace):
    workspace.python(JOB + "    gputrail.flush(), gputrail.mark('end')", GPUTRAIL_EVENT_BUDGET="10")
    batches = workspace.batches()
    held = next(b for b in batches if len(decode([Message("", b.read_bytes())]).folded))
    payload = held.read_bytes()
    held.unlink()
    stored = workspace.one("select events_stored from processes")
    assert workspace.one("select reason, events from losses") == ("gap", 21_001 - stored)

    workspace.send(payload, payload)
    assert workspace.sql(TOTALS) == EXACT
    assert workspace.sql("from losses") == []


def test_a_damaged_summary_rejects_its_message(workspace):
    workspace.python(JOB, GPUTRAIL_EVENT_BUDGET="10")
    payloads = [batch.read_bytes() for batch in workspace.batches()]
    good = next(payload for payload in payloads if b"gputrail.summary" in payload)
    count_at = good.index(b"\x3a", good.index(b"gputrail.summary") + 18) + 3
    bad = good[:count_at] + bytes([good[count_at] ^ 1]) + good[count_at + 1 :]
    decoded = decode([Message("bad", bad), Message("good", good)])
    assert [reject.origin for reject in decoded.rejects] == ["bad"]
    assert decoded.folded == decode([Message("good", good)]).folded


def test_an_unusable_budget_is_named(workspace):
    done = workspace.python("gputrail.start()", GPUTRAIL_EVENT_BUDGET="lots")
    assert "GPUTRAIL_EVENT_BUDGET is ignored" in done.stderr
    refused = workspace.cli("run", "--event-budget", "-5", "--", "true", expect=1)
    assert "--event-budget cannot be used" in refused.stderr
    echo = ["sh", "-c", "echo $GPUTRAIL_EVENT_BUDGET"]
    assert workspace.cli("run", "--event-budget", "0", "--", *echo).stdout == "0\n"
