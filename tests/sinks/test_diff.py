import io
import random

import pytest

import gputrail
from gputrail.pipeline import worker
from gputrail.pipeline.rollup import roll_up
from gputrail.schemas.errors import QueryError, Regression
from gputrail.schemas.reports import Format, Selection
from gputrail.sinks import gate
from gputrail.sinks.diff import Side, compare, print_diff
from tests.support import otlp

MS = 1_000_000


def run(service, version, nodes, kind="kernel", rank=0, start_ns=otlp.EPOCH_NS):
    """`nodes` are (name, duration, step), one after the other."""
    spans = []
    for name, ns, step in nodes:
        more = {} if step is None else {"step": step}
        spans.append(otlp.span(name, int(ns), start_ns, kind=kind, **more))
        start_ns += int(ns)
    labels = {"service.name": service, "service.version": version, "gputrail.rank": rank}
    return otlp.message(spans, labels)


def loop(steps, stepped=True, **durations):
    """Each step calls each node once for each of its durations, in milliseconds, within 1%."""
    jitter = random.Random(str(durations)).uniform
    return [
        (name, ms * MS * jitter(0.99, 1.01), step if stepped else None)
        for step in steps
        for name, calls in durations.items()
        for ms in calls
    ]


def compared(workspace, service, per=None):
    with gputrail.Store(workspace.store) as store:
        return compare(store, *(Side(v, Selection(service, v)) for v in "ab"), per)


def changes(comparison):
    rows = comparison.nodes.project("name, change, evidence").fetchall()
    return {name: (change, evidence) for name, change, evidence in rows}


def store(workspace, *messages):
    workspace.send(*messages)
    workspace.deliver()


def test_each_kind_of_change_is_named_and_the_parts_add_up(workspace):
    a = loop(range(20), slow=[1], fast=[2], more=[1], less=[1] * 3, both=[1], old=[1], same=[5])
    b = loop(range(50), slow=[4], fast=[1], more=[1] * 3, less=[1], both=[5] * 2, new=[1], same=[5])
    store(workspace, run("s", "a", a), run("s", "b", b), run("s", "b", b, rank=1))
    comparison = compared(workspace, "s")
    assert {name: change for name, (change, _) in changes(comparison).items()} == {
        "slow": "slower",
        "fast": "faster",
        "more": "called more",
        "less": "called less",
        "both": "slower",
        "old": "gone",
        "new": "new",
        "same": "noise",
    }
    assert {evidence for _, evidence in changes(comparison).values()} == {"clear", None}
    figures = "added_ns, from_speed_ns, from_calls_ns, basis, a_units, b_units"
    [(added, speed, calls, *units)] = (
        comparison.nodes.filter("name = 'both'").project(figures).fetchall()
    )
    totals = [sum(int(ns) for name, ns, _ in side if name == "both") for side in (a, b)]
    assert added == speed + calls == pytest.approx(totals[1] / 50 - totals[0] / 20, abs=1)
    assert (calls, units) == (pytest.approx(totals[0] / 20, abs=2), ["step", 20, 100])

    table = io.StringIO()
    print_diff(comparison, 3, Format.TABLE, table)
    assert [line.split()[-1] for line in table.getvalue().splitlines()[2:4]] == ["both", "slow"]
    with pytest.raises(Regression, match="'both'"):
        gate.check(comparison, 50)
    assert "no more than 100%" in gate.check(comparison, 100)


def test_what_is_not_evidence_is_noise_and_a_longer_tail_is_not(workspace):
    a = loop(range(400), outlier=[1], tiny=[1] * 20, tail=[1]) + loop(range(4), few=[1])
    b = loop(range(400), outlier=[1], tiny=[1.015] * 20) + loop(range(4), few=[9])
    b += [("tail", MS * (1 if step % 10 else 20), step) for step in range(400)]
    b[0] = ("outlier", 5000 * MS, 0)
    store(workspace, run("s", "a", a), run("s", "b", b))
    assert changes(compared(workspace, "s")) == {
        "outlier": ("noise", None),
        "tiny": ("noise", None),
        "few": ("noise", None),
        "tail": ("slower", "clear"),
    }


def test_a_few_long_waits_on_the_gpu_are_weak_evidence_and_on_the_host_none(workspace):
    a, b = (loop(range(60), False, wait=[1]) for _ in "ab")
    b[:4] = [("wait", 9 * MS, None)] * 4
    sides = [("a", a), ("b", b)]
    store(workspace, *(run(kind, v, n, kind) for kind in ("kernel", "range") for v, n in sides))
    assert changes(compared(workspace, "range")) == {"wait": ("noise", None)}
    on_gpu = compared(workspace, "kernel")
    assert changes(on_gpu) == {"wait": ("slower", "weak")}
    assert "the evidence is not clear" in gate.check(on_gpu, 5)


def test_a_busy_host_is_weak_evidence_and_slower_code_is_clear(workspace):
    a = loop(range(200), disturbed=[1, 1], changed=[1], all_reduce=[1], small=[0.01])
    b = loop(range(200), disturbed=[1, 2], changed=[1.2], all_reduce=[1.5], small=[0.012])
    store(workspace, run("s", "a", a, "range"), run("s", "b", b, "range"))
    assert changes(compared(workspace, "s")) == {
        "disturbed": ("slower", "weak"),
        "changed": ("slower", "clear"),
        "all_reduce": ("slower", "weak"),
        "small": ("noise", None),
    }


def test_a_store_whose_rollups_have_no_steps_is_compared_per_process(workspace, monkeypatch):
    work = loop(range(20), work=[1])
    with monkeypatch.context() as older:
        added = ["max_self_ns", "first_step", "last_step", "steps"]
        older.setattr(worker, "roll_up", lambda spans: roll_up(spans).drop_columns(added))
        store(workspace, run("s", "a", work))
    store(workspace, run("s", "b", loop(range(20), work=[2])))
    comparison = compared(workspace, "s")
    assert (comparison.basis, changes(comparison)) == ("process", {"work": ("slower", "clear")})


def test_set_up_skipped_steps_and_a_cold_start_are_no_regression_and_hide_none(workspace):
    def job(steps, cold_ms, ms):
        set_up = [("load", MS, None)] * 50 + [("init", MS / 10, 0)] * 50
        return [*set_up, ("work", cold_ms * MS, 0), *loop(steps, work=[ms] * 4)]

    store(
        workspace,
        *(run(service, "a", job(range(100), 9000, 1)) for service in ("same", "worse")),
        run("same", "b", job([*range(20), *range(500, 520)], 9900, 1)),
        run("worse", "b", job(range(100), 100, 2)),
    )
    same = compared(workspace, "same")
    assert changes(same) == {"init": ("noise", None), "work": ("noise", None)}
    assert "100 in 'a', 40 in 'b'" in same.summary
    assert "no more than 5%" in gate.check(same, 5)
    with pytest.raises(Regression):
        gate.check(compared(workspace, "worse"), 50)


def test_the_gate_passes_a_longer_run_a_new_name_and_a_change_that_does_not_matter(workspace):
    def job(count, **nodes):
        return loop(range(count), False, big=[10], **nodes)

    a = job(50, mid=[5], small=[0.01])
    sides = {
        "longer": job(150, mid=[5], small=[0.01]),
        "renamed": job(50, other=[5], small=[0.01]),
        "small": job(50, mid=[5], small=[0.1]),
        "more": job(50, mid=[5] * 2, small=[0.01]),
    }
    store(workspace, *(run(s, v, n) for s, b in sides.items() for v, n in [("a", a), ("b", b)]))
    assert "length of the run" in gate.check(compared(workspace, "longer"), 2)
    for service in ("renamed", "small"):
        assert gate.check(compared(workspace, service), 2) == "clear changes add no more than 2%."
    with pytest.raises(Regression, match="'mid'"):
        gate.check(compared(workspace, "more"), 2)


def test_the_gate_does_not_pass_what_it_cannot_judge(workspace):
    work = loop(range(20), work=[1])
    store(
        workspace,
        run("no gpu", "a", work),
        *(run("no gpu", version, work, "range") for version in "ab"),
        *(run("short", version, work[:3]) for version in "ab"),
    )
    for service, why in [("no gpu", "only one side has GPU work"), ("short", "10 calls")]:
        with pytest.raises(QueryError, match=why):
            gate.check(compared(workspace, service), 5)
    with pytest.raises(QueryError, match="several services: 'no gpu', 'short'"):
        compared(workspace, None)
    with pytest.raises(QueryError, match="'a' has no nodes for --service 'other'"):
        compared(workspace, "other")
