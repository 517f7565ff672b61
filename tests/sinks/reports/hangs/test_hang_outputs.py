"""One hang in the command, in `explain`, in what `run` prints and in /metrics."""

import time

import pytest

import gputrail
from gputrail.schemas.config.settings import load_settings
from gputrail.schemas.models.health import PipelineHealth
from gputrail.sinks.reports.hangs import describe_open_hangs
from gputrail.sinks.web.prometheus.route import Scraper
from tests.support.fleet import Scrape
from tests.support.manual import examples, path_with, shell, stand_in
from tests.support.server import Server
from tests.support.stalls import call, done, job, launcher


@pytest.fixture
def ranks(workspace):
    ranks = job(workspace, 4)
    for number, rank in enumerate(ranks):
        if number == 2:
            rank.stall(done(6), frames=[("lo\x1b[2Jad", "/job/data.py", 7)])
        else:
            rank.stall(done(6), call(7)).stall(done(6), call(7), at_s=80)
    workspace.deliver()
    return ranks


def test_with_no_hang_the_json_is_an_empty_array(workspace):
    job(workspace, 2)
    assert workspace.cli_json("hangs") == workspace.cli_json("hangs", "--past") == []
    assert "no process has reported a hang" in workspace.cli("hangs").stderr


def test_equal_stacks_are_shown_once_and_names_stay_text(workspace, ranks):
    text = workspace.cli("hangs").stdout
    assert "the culprit is rank 2." in text
    assert "culprit: rank 2 on h0, pid 102 (stuck)" in text
    assert "  > lo\\x1b[2Jad (/job/data.py:7)" in text
    assert "waiting: ranks 0, 1, 3 on h0, in all_reduce #7 in group 0" in text
    assert text.count("  > main (/job/train.py:30)") == 1


@examples("hangs.md", example="gputrail hangs --past")
def test_the_manuals_commands(workspace, ranks, example):
    done = shell(workspace, example.text, PATH=path_with(stand_in(workspace, "torchrun", "")))
    assert "the culprit is rank 2." in done.stdout
    assert "no stall has come to an end" in done.stderr


def test_a_filter_chooses_rows_and_changes_no_verdict(workspace, ranks):
    rows = workspace.cli_json("hangs")
    assert [row["rank"] for row in rows] == [2, 0, 1, 3]
    assert {"run", "rank", "role", "since_ns", "collective", "stack"} <= rows[0].keys()
    assert workspace.cli_json("hangs", "--rank", 0) == [rows[1]]
    assert workspace.cli_json("hangs", "--run", "job", "--since", "1m") == rows
    for flags in (["--host", "other"], ["--service", "other"], ["--until", "2h"]):
        assert workspace.cli_json("hangs", *flags) == []
    text = workspace.cli("hangs", "--rank", 0).stdout
    assert "the culprit is rank 2." in text
    assert "waiting: rank 0 on" in text


def test_explain_has_the_hang(workspace, ranks):
    for flags in ([], ["--rank", 0]):
        [finding] = workspace.cli_json("explain", *flags)
        assert (finding["cause"], finding["ranks"]) == ("hang", [2])
        assert finding["location"].endswith("(/job/data.py:7)")
    assert len(workspace.sql(finding["sql"])) == 4


def test_runs_key_for_a_hang_outlasts_later_reports_and_the_jobs_end(workspace, ranks):
    def described():
        workspace.deliver()
        with gputrail.Store(workspace.store) as store:
            return describe_open_hangs(store, "job")

    [(key, text)] = described()
    assert "the culprit is rank 2." in text
    assert "\x1b" not in text
    for rank in ranks[:2]:
        rank.stall(done(6), call(7), at_s=160).end(161, call(7))
    launcher(workspace, -9)
    assert [each for each, _ in described()] == [key]


def test_the_metric_has_a_hang_only_while_it_lasts(workspace, ranks):
    scraper = Scraper(load_settings(), lambda: PipelineHealth(None, 0, 0, 0, 0, 0))

    def scrape():
        workspace.deliver()
        return Scrape(scraper.scrape(time.time()).decode())

    assert scrape().by("hung_ranks", "run", "role") == {
        ("job", "culprit"): 1,
        ("job", "waiting"): 3,
    }
    assert scrape().by("hang_culprit", "rank", "reason") == {("2", "stuck"): 1}
    ranks[2].stall(done(6), phase="checkpoint", at_s=81)
    assert scrape().by("hung_ranks", "role") == {}
    ranks[2].stall(done(6), at_s=82)
    assert scrape().one("hung_ranks") == 4
    for rank in ranks:
        rank.say("resumed", 90)
    assert scrape().by("hung_ranks", "role") == {}


def test_the_view_can_be_read_over_http(workspace, ranks):
    reply = Server(workspace).sql("select rank from hangs where role = 'culprit'")
    assert reply.json() == [{"rank": 2}]
