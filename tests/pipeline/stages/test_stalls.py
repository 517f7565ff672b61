"""The row kind `stalls`, from the wire to its expiry."""

import json
import time

from tests.support import otlp

DAY_NS = 24 * 3600 * 10**9


def stall(report, duration_ns=5):
    text = report if isinstance(report, str) else json.dumps(report)
    return otlp.span("gputrail.stall", duration_ns, kind="marker", stall=text)


def test_each_report_is_one_row_and_no_event(workspace):
    message = otlp.message([stall({"state": "stalled", "step": 4}), stall({"state": "resumed"}, 9)])
    workspace.send(message, message)
    rows = workspace.sql(
        "select service, start_ns, last_ns - start_ns, attributes from _stalls order by last_ns"
    )
    assert rows == [
        ("other", otlp.EPOCH_NS, 5, '{"state":"stalled","step":4}'),
        ("other", otlp.EPOCH_NS, 9, '{"state":"resumed"}'),
    ]
    assert workspace.sql("from spans") == []
    workspace.cli("verify")


def test_a_report_that_is_not_strict_json_spoils_no_query(workspace):
    odd = ["", "{", "[]", "3", "{}", '{"state": 1}', '{"state": "x", "a": NaN}', "[" * 100_000]
    spans = [*map(stall, odd), stall(r'{"state": "\ud800"}')]
    workspace.send(otlp.message([*spans, otlp.span("gputrail.stall", kind="marker")]))
    assert workspace.sql("select attributes->>'state' from _stalls") == [("?",)]


def test_reports_are_merged_and_kept_as_long_as_the_totals(workspace, monkeypatch):
    for step in range(3):
        workspace.send(otlp.message([stall({"state": "stalled", "step": step})]))
        assert workspace.one("select count(*) from _stalls") == step + 1
    now_ns = time.time_ns()
    for days, count in [(100, 3), (200, 3), (300, 3), (450, 0)]:
        monkeypatch.setattr(time, "time_ns", lambda days=days: now_ns + days * DAY_NS)
        workspace.cli("maintain")
        assert workspace.stored("select count(*) from _stalls") == [(count,)]


def test_reports_are_deleted_with_their_service(workspace):
    for service in ("kept", "gone"):
        spans = [otlp.span("work"), stall({"state": "stalled"})]
        workspace.send(otlp.message(spans, {"service.name": service, "service.version": "1"}))
    workspace.cli("delete", "--service", "gone", "--version", "1", "--yes")
    assert workspace.sql("select service from _stalls") == [("kept",)]
