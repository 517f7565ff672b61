import contextlib
import copy
import enum
import functools
import inspect
import json
import pickle
import sys
import threading
import time

import numpy as np
import pytest

import gputrail


def test_nested_ranges_give_paths_parents_and_self_time(recording):
    with gputrail.range("step"):
        for name in ("forward", "backward"):
            with gputrail.range(name):
                time.sleep(0.002)
    rows = recording.sql(
        "select path, span_id, parent_span_id, trace_id, duration_ns, self_ns from spans order by 2"
    )
    step, forward, backward = rows
    assert [row[0] for row in rows] == ["step", "step/forward", "step/backward"]
    assert [row[2] for row in rows] == [None, step[1], step[1]]
    assert step[3] == forward[3] == backward[3]
    assert step[5] == step[4] - forward[4] - backward[4]
    assert forward[5] == forward[4]


def test_times_agree_with_the_systems_clocks(recording):
    for pause in (0.001, 0.3):  # the second outlasts a pass of the drain thread
        wall, outer = time.time_ns(), time.monotonic_ns()
        with gputrail.range(f"{pause}"):
            inner = time.monotonic_ns()
            time.sleep(pause)
            inner = time.monotonic_ns() - inner
        outer, wall_after = time.monotonic_ns() - outer, time.time_ns()
        start, duration = recording.one(
            "select start_ns, duration_ns from spans where name = ?", f"{pause}"
        )
        assert inner - 20_000 <= duration <= outer + 20_000
        assert wall - 1_000_000 <= start <= wall_after - duration + 1_000_000


def test_each_root_range_starts_a_trace(recording):
    for _ in range(3):
        with gputrail.range("root"):
            gputrail.mark("inside")
    assert recording.one("select count(distinct trace_id), count(distinct span_id) from spans") == (
        3,
        6,
    )


def test_push_and_pop_mix_with_blocks_and_a_spare_pop_does_nothing(recording):
    gputrail.pop_range()
    pushed = gputrail.push_range("pushed", flops=5)
    with gputrail.range("block"):
        time.sleep(0.001)
        gputrail.pop_range()  # ends the pushed range, not the block
        with gputrail.range("late"):
            pass
    assert (pushed.name, pushed.elapsed() >= 1_000_000) == ("pushed", True)
    assert recording.paths() == {"pushed": 1, "pushed/block": 1, "pushed/block/late": 1}


def test_a_range_works_in_an_exit_stack_and_can_be_entered_again(recording):
    again = gputrail.range("again")
    with contextlib.ExitStack() as stack:
        assert stack.enter_context(again) is again
        with again:
            pass
    with again:
        pass
    assert recording.paths() == {"again": 2, "again/again": 1}


def test_a_range_survives_pickling_and_copying(recording):
    original = gputrail.range("kept", flops=7, layer=2)
    for duplicate in (pickle.loads(pickle.dumps(original)), copy.deepcopy(original)):
        with duplicate:
            pass
    assert (
        recording.sql("select name, flops, attributes from spans")
        == [("kept", 7, '{"layer":2}')] * 2
    )


def test_decorated_functions_keep_their_identity_and_results(recording):
    class Model:
        @gputrail.range
        def bare(self, x):
            """Doubles."""
            return 2 * x

        @gputrail.range("named")
        @staticmethod
        def countdown(n):
            return n and Model.countdown(n - 1)

        @gputrail.range()
        @classmethod
        def make(cls):
            return cls()

    assert (Model.make().bare(x=4), Model.countdown(1)) == (8, 0)
    assert (Model.bare.__doc__, list(inspect.signature(Model.bare).parameters)) == (
        "Doubles.",
        ["self", "x"],
    )
    paths = {path.rpartition("<locals>.")[2] for path in recording.paths()}
    assert paths == {"Model.bare", "Model.make", "named", "named/named"}


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ValueError("a secret"), "ValueError"),
        (KeyboardInterrupt(), "KeyboardInterrupt"),
        (SystemExit(3), "SystemExit"),
        (SystemExit(0), None),
        (StopIteration(), None),
    ],
)
def test_an_exception_passes_through_and_sets_the_status(recording, error, status):
    with pytest.raises(type(error)), gputrail.range("outer"), gputrail.range("inner"):
        raise error
    assert (
        recording.sql("select status, status_message from spans")
        == [(status and "error", status)] * 2
    )
    assert recording.one("select sum(error_count) from node_stats") == (2 if status else 0)


def test_colours_flops_cache_misses_and_attributes_are_stored(recording):
    values = {"n": 3, "ok": True, "lr": 0.5, "tag": "é'\"", "shape": (2, 3), "wide": 2**64 - 1}
    extra = {"model.name": "m", "count": np.int64(4), "half": np.float32(0.5)}
    color = gputrail.ProfilerColor.ORANGE
    with gputrail.range("r", color, flops=2e9, device=1, attributes=extra, **values) as open_range:
        open_range.set(cache_misses=2**40, n=4)
    gputrail.mark("m", color=gputrail.ProfilerColor(1, 2, 3, 4), loss=0.25)
    (*figures, attributes), marker = recording.sql(
        "select color, flops, cache_misses, device, attributes from spans order by span_id"
    )
    assert figures == ["#ffa500", 2e9, 2**40, 1]
    assert json.loads(attributes) == values | extra | {
        "n": 4,
        "shape": [2, 3],
        "wide": str(2**64 - 1),
    }
    assert marker == ("#01020304", None, None, None, '{"loss":0.25}')


def test_markers_and_messages_are_instants_and_not_nodes(recording):
    gputrail.mark("outside")
    with gputrail.range("r"):
        gputrail.message("é" * 3000)
    assert recording.sql(
        "select kind, name, path, duration_ns from spans where kind != 'range' order by 1"
    ) == [
        ("marker", "outside", "", None),
        ("message", "é" * 2000, "r", None),
    ]
    assert recording.sql("select name from node_stats") == [("r",)]


def test_any_name_is_kept_as_text(recording):
    class Phase(enum.StrEnum):
        WARM = "warm"

    for name in ("", "a/b\\c", "nul\0", "lone\udc80", 17, b"bytes", Phase.WARM, "漢" * 400):
        with gputrail.range(name):
            pass
    names = ["", "a/b\\c", "nul\0", "lone\\udc80", "17", "bytes", "warm", "漢" * 341]
    assert [name for (name,) in recording.sql("select name from spans order by span_id")] == names
    assert "a\\/b\\\\c" in recording.paths()


def test_the_step_is_process_wide_and_is_the_one_at_the_beginning(recording):
    gputrail.mark("before")
    assert gputrail.step() == 1
    with gputrail.range("across"):
        other = threading.Thread(target=gputrail.step)
        other.start(), other.join()
        gputrail.mark("second")
    assert (gputrail.step(100), gputrail.step()) == (100, 101)
    gputrail.mark("resumed")
    steps = dict(recording.sql("select name, step from spans"))
    assert steps == {"before": None, "across": 1, "second": 2, "resumed": 101}


def test_threads_have_their_own_stacks_ids_and_names(recording):
    def work():
        with gputrail.range("first"):
            pass
        gputrail.set_thread_name("renamed")
        gputrail.mark("second")

    with gputrail.range("main"):
        thread = threading.Thread(target=work, name="loader")
        thread.start(), thread.join()
    assert recording.sql("select path, thread_name, thread_id from spans order by span_id") == [
        ("main", "MainThread", threading.get_native_id()),
        ("first", "loader", thread.native_id),
        ("", "renamed", thread.native_id),
    ]


def test_thousands_of_short_lived_threads_lose_nothing(recording):
    def work():
        with gputrail.range("outer"), gputrail.range("inner"):
            pass

    for _ in range(60):  # more threads than the largest ring file has blocks
        threads = [threading.Thread(target=work) for _ in range(100)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert recording.paths() == {"outer": 6000, "outer/inner": 6000}
    assert recording.sql("from losses") == []


def test_ranges_left_open_are_unfinished_and_out_of_the_statistics(recording):
    thread = threading.Thread(target=gputrail.push_range, args=["abandoned"])
    thread.start(), thread.join()
    with gputrail.range("cut short"):
        gputrail.stop()
    assert recording.sql("select name, unfinished, self_ns from spans order by 1") == [
        ("abandoned", True, None),
        ("cut short", True, None),
    ]
    assert recording.sql("from node_stats") == []


def test_ranges_stay_balanced_when_recording_is_switched_inside_them(workspace):
    gputrail.push_range("before start")
    gputrail.start()
    with gputrail.range("first run"):
        gputrail.stop()
        gputrail.start()
        gputrail.push_range("second run")
    with gputrail.range("inner"):
        pass
    gputrail.pop_range()
    gputrail.pop_range()
    with gputrail.range("after"):
        pass
    assert dict(workspace.sql("select path, unfinished from spans")) == {
        "first run": True,
        "second run": False,
        "second run/inner": False,
        "after": False,
    }


def test_a_heartbeat_shows_where_each_thread_is(recording):
    with gputrail.range("step"), gputrail.range("all_reduce"):
        (waiting,) = json.loads(recording.one("select open_ranges from processes"))
    assert waiting["name"] == "step/all_reduce"
    assert waiting["attributes"]["thread.id"] == threading.get_native_id()
    assert waiting["time_ns"] == recording.one(
        "select start_ns from spans where name = 'all_reduce'"
    )


def test_recording_leaks_no_references(recording):
    name, value = "".join(["na", "me"]), "".join(["val", "ue"])

    def use():
        with (
            contextlib.suppress(KeyError),
            gputrail.range(name, "red", tag=value) as entered,
            entered,
        ):
            gputrail.push_range(name), gputrail.mark(name, tag=value), gputrail.pop_range()
            gputrail.message(value), gputrail.register_allocation(1, 2, name)
            list(gputrail.range(name)(lambda: (yield value))())
            raise KeyError

    [use() for _ in range(100)]
    before = sys.getrefcount(name), sys.getrefcount(value), sys.getallocatedblocks()
    for _ in range(3000):
        use()
    assert (sys.getrefcount(name), sys.getrefcount(value)) == before[:2]
    assert sys.getallocatedblocks() - before[2] < 1000


def test_a_colour_has_many_spellings(recording):
    for color in (
        "Orange",
        "#FFA500",
        "#ffa500ff",
        0xFFA500,
        [255, 165, 0],
        "#ffa50g",
        (256, 0, 0),
        -1,
    ):
        gputrail.mark("m", color)
    colors = [color for (color,) in recording.sql("select color from spans order by span_id")]
    assert colors == ["#ffa500"] * 5 + [None] * 3


def test_decorating_never_breaks_what_it_decorates(recording, capsys):
    @gputrail.range
    class Model:
        @gputrail.range("size")
        @property
        def size(self):
            return 3

        def __call__(self):
            pass

        def __str__(self):
            return "layer"

    cached = gputrail.range("cached")(functools.cache(abs))
    assert (isinstance(Model(), Model), Model().size, cached(-2), cached.cache_info().misses) == (
        True,
        3,
        2,
        1,
    )
    with gputrail.range(Model()):
        gputrail.range("wrong order")(contextlib.contextmanager(lambda: (yield)))
    assert set(recording.paths()) == {"size", "cached", "layer"}
    not_timed, wrong_order = capsys.readouterr().err.splitlines()
    assert ("decorate its methods" in not_timed, "below its other" in wrong_order) == (True, True)
