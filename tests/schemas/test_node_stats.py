import json
from datetime import timedelta
from importlib.resources import files

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gputrail import NodeStats

MS = 1_000_000
executions = st.lists(st.tuples(st.integers(0, 2**62), st.integers(0, 2**50)), max_size=4)


def recorded(runs, **measured):
    stats = NodeStats(**measured)
    for run in runs:
        stats.record_execution(*run)
    return stats


measured = st.none() | st.integers(0, 2**70)
node_stats = st.builds(recorded, executions, flops=measured, cache_misses=measured)


def test_the_contracts_example():
    stats = recorded([(100 * MS, 1024), (timedelta(milliseconds=150), 2048)])
    assert (stats.execution_count, stats.avg_time(), stats.time_variance()) == (
        2,
        125 * MS,
        50 * MS,
    )
    assert (stats.memory_allocated, stats.peak_memory) == (3072, 2048)
    assert stats.performance_score() == pytest.approx(0.5256144, abs=1e-12)
    assert (stats.is_hot(2), stats.is_hot(3)) == (True, False)


def test_empty_and_large():
    assert (NodeStats().avg_time(), NodeStats().min_time, NodeStats().flops) == (0, 0, None)
    assert NodeStats(execution_count=2**33, total_time=3 * 2**33 + 1).avg_time() == 3


def test_json_is_what_serde_reads():
    assert json.loads(recorded([(1_125_000_001, 0)]).model_dump_json()) == {
        "execution_count": 1,
        **{
            name: {"secs": 1, "nanos": 125_000_001}
            for name in ("total_time", "min_time", "max_time")
        },
        "memory_allocated": 0,
        "peak_memory": 0,
        "cache_misses": None,
        "flops": None,
    }


@given(node_stats)
def test_json_round_trips_and_fits_the_schema(stats):
    schema = json.loads(files("gputrail.schemas").joinpath("json/NodeStats.json").read_text())
    jsonschema.validate(json.loads(stats.model_dump_json()), schema)
    assert NodeStats.model_validate_json(stats.model_dump_json()) == stats


@given(node_stats, node_stats, node_stats)
def test_merge_is_associative_and_commutative_and_empty_changes_nothing(a, b, c):
    assert a.merge(b).merge(c) == a.merge(b.merge(c))
    assert a.merge(b) == b.merge(a)
    assert a.merge(NodeStats()) == a


@given(executions, executions)
def test_merge_equals_recording_both_and_keeps_what_was_measured(left, right):
    assert recorded(left, flops=2).merge(recorded(right, flops=3, cache_misses=0)) == recorded(
        left + right, flops=5, cache_misses=0
    )


@pytest.mark.parametrize("duration", [-1, 0.5, "1s", True, {"secs": 1}, timedelta(seconds=-1)])
def test_what_is_not_a_duration_is_refused(duration):
    with pytest.raises(ValueError, match="duration"):
        NodeStats().record_execution(duration, 0)
    with pytest.raises(ValueError, match="total_time"):
        NodeStats(total_time=duration)
