"""Step records in the pipeline: their columns, bad ones, and merging old ones into hours."""

import pyarrow as pa
import pytest

from gputrail.pipeline.source import Message
from gputrail.pipeline.stages.decode import decode
from gputrail.pipeline.stages.steps import SLOW_STEPS_KEPT, merge_steps
from gputrail.schemas import native
from gputrail.schemas.store import tables
from gputrail.schemas.store.rows import COARSE_WINDOW_NS
from gputrail.schemas.store.wire import varint
from tests.support import otlp

HOUR_NS = COARSE_WINDOW_NS


def test_the_recorder_and_the_schema_have_the_same_columns():
    assert tables.STEPS.names == [*tables.LABELS.names, *native.STEP_COLUMNS]


@pytest.mark.parametrize("rows", [b"\x00", b"\x01\x01", b"\x11\x02", b"\x01\x02" * 100])
def test_a_message_with_bad_rows_is_rejected_whole(rows):
    span = otlp.span("gputrail.steps")
    valid = b"\x01" + varint(2 * otlp.EPOCH_NS)
    span.attributes.add(key="gputrail.steps").value.bytes_value = valid + rows
    decoded = decode([Message("bad", otlp.message([span, otlp.span("other")]))])
    assert (len(decoded.rejects), len(decoded.steps), len(decoded.spans)) == (1, 0, 0)


def test_hours_keep_the_totals_and_the_slowest_steps():
    rows = []
    for step in range(2000):
        key = {"process": "p", "start_ns": step * HOUR_NS // 1000, "step": step}
        duration = 1000 + step if step % 10 == 5 else 10
        host = {"step_count": 1, "duration_ns": duration, "other_ns": duration, "rss_bytes": step}
        rows.append(key | host | ({"other_ns": None} if step == 8 else {}))
        rows += [key | {"device": 0, "first_ns": step, "busy_ns": ns} for ns in (7, -2)]
    once = merge_steps(COARSE_WINDOW_NS, pa.Table.from_pylist(rows, tables.STEPS))
    merged = once.to_pylist()

    hosts = {row["start_ns"]: row for row in merged if row["duration_ns"] is not None}
    busy = {row["start_ns"]: row["busy_ns"] for row in merged if row["device"] == 0}
    assert busy == {start: 5 * row["step_count"] for start, row in hosts.items()}
    assert sum(row["duration_ns"] for row in hosts.values()) == sum(
        row.get("duration_ns", 0) for row in rows
    )
    alone = [row["step"] for row in hosts.values() if row["step_count"] == 1]
    slowest = [end - 10 * n - 5 for end in (1000, 2000) for n in range(SLOW_STEPS_KEPT)]
    assert sorted(alone) == sorted([8, *slowest])
    last = hosts[HOUR_NS]
    assert (last["step"], last["last_step"], last["step_count"]) == (1000, 1999, 950)
    assert (last["max_duration_ns"], last["rss_bytes"]) == (2495, 1999)
    assert last["other_ns"] == last["duration_ns"]
    assert merge_steps(COARSE_WINDOW_NS, once) == once
