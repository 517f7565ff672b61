"""Rationed events are in no totals, so only what reads those events warns of them."""

import pytest

import gputrail
from gputrail.sinks.web.page import contents
from gputrail.sinks.web.page.scope import Scope
from tests.support import otlp
from tests.support.fleet import Recorder, event

T = otlp.EPOCH_NS


def leaks(version, calls, every, **lost):
    """It leaks 1,000 bytes a step, of which `every` so many are on record."""
    spans = []
    for step in range(400):
        at_ns = T + step * 10**7
        spans += [event("range", "work", 1000, at_ns, step=step) for _ in range(calls)]
        if step % every == 0:
            held = {"bytes": 1000, "address": 1 + step, "in_use_bytes": 1000 * (step + 1)}
            spans.append(event("alloc", "leak", 0, at_ns, step=step, device=0, **held))
    return Recorder(version=version).batch(*spans, state="stopped", at_ns=T + 4 * 10**9, **lost)


@pytest.fixture(autouse=True)
def stored(workspace):
    workspace.send(leaks("whole", 1, 1), leaks("rationed", 2, 10, rationed=9000))
    workspace.deliver()


def test_totals_are_not_doubted(workspace, command):
    for arguments in (["top"], ["top", "--tree"], ["timeline"], ["export", "folded"]):
        assert "(rationed)" not in command(*arguments).err
    assert "too low" not in command("diff", "whole", "rationed").err
    (row,) = command.json("diff", "whole", "rationed")
    assert (row["change"], row["evidence"]) == ("called more", "clear")
    with gputrail.Store(workspace.store) as store:
        banner = contents.losses(store, Scope("trainer", None, T, T + 10**10))
    assert (banner["lost"], banner["rationed"]) == ([], 9000)


@pytest.mark.parametrize("form", ["perfetto", "otlp", "pprof", "parquet", "folded --by allocated"])
def test_what_reads_raw_events_says_what_it_lacks(command, tmp_path, form):
    said = command("export", *form.split(), "-o", tmp_path / "out").err
    assert ("9,000 markers" in said, "too low" in said) == (True, False)


def test_a_leaks_holder_is_a_lower_bound_and_its_layer_has_the_true_rate(command):
    found = command.json("memory", "--show", "growth")
    assert {
        (r["version"], r["name"]): (r["bytes_per_step"], r["is_lower_bound"]) for r in found
    } == {
        ("whole", "leak"): (1000, False),
        ("rationed", "leak"): (100, True),
        ("rationed", None): (1000, False),
    }
    done = command("memory", "--version", "rationed")
    assert ["at least" in line for line in done.out.splitlines() if "leak" in line] == [True] * 3
    assert ("lower bounds" in done.err, "exact" in done.err) == (True, False)
    assert "at least" not in command("memory", "--version", "whole").out
