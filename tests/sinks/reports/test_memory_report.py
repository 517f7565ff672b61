"""`memory`, and the views behind it."""

import collections
import itertools
import random
import signal
import time

import pytest

import gputrail
from tests.support import otlp
from tests.support.nvidia import on_stand_ins

T = otlp.EPOCH_NS
USAGE = """select device, allocator, live_bytes, peak_bytes, basis, untracked_bytes, unmatched_frees
           from memory_usage order by all"""
HOLDERS = "select path, name, at_peak_bytes, at_end_bytes from memory_holders order by all"

TRAINING = """
    import collections, itertools
    gputrail.start(os.environ["NAME"])
    addresses, live = itertools.count(1), set()
    def allocate(size, name):
        live.add(address := next(addresses))
        gputrail.register_allocation(address, size, name, device=0)
        return address
    def free(address):
        live.remove(address), gputrail.unregister_allocation(address)

    with gputrail.range("warm up"):
        for _ in range(300): allocate(1 << 20, "weights")
    cache, teeth = collections.deque(), {7: [], 50: []}
    for step in range(100):
        gputrail.step()
        with gputrail.range("forward"):
            churn = [allocate(1000 + step % 3, "tensor") for _ in range(5)]
            if os.environ["NAME"] == "leaky": allocate(64, "tensor")
        with gputrail.range("cache"):
            cache.append(allocate(4096, "entry"))
            if len(cache) > 70: free(cache.popleft())
        for period, tooth in teeth.items():
            with gputrail.range(f"saw {period}"):
                while step % period == 0 and tooth: free(tooth.pop())
                tooth.append(allocate(512, "tooth"))
        for address in churn: free(address)
    for address in list(live): free(address)
"""


def test_a_planted_leak_is_found_and_a_clean_run_raises_none(workspace, command):
    for name in ("leaky", "clean"):
        workspace.python(TRAINING, NAME=name)
    (leak,) = command.json("memory", "--show", "growth")
    assert [leak[name] for name in ("service", "path", "name", "bytes_per_step")] == [
        "leaky",
        "forward",
        "tensor",
        64,
    ]
    leaky = command("memory", "--service", "leaky")
    assert (leaky.out.split("Keeps growing:")[1].split()[-1], leaky.err) == ("forward", "")
    table, said = command("memory", "--service", "clean")
    assert ("Keeps growing" in table, "no path's memory" in said) == (False, True)


def send_changes(workspace, changes, service="other", addressed=True):
    """A change is (time, address, bytes, path) and perhaps a gauge. A free has negative bytes."""
    spans = []
    for number, (at, address, size, path, *gauge) in enumerate(sorted(changes), 1):
        ours = {"kind": "alloc" if size > 0 else "free", "bytes": abs(size), "path": path}
        ours |= {"address": address} if addressed else {}
        ours |= {"in_use_bytes": gauge[0]} if gauge else {}
        spans.append(otlp.span("torch", 0, T + at, device=0, **ours))
        spans[-1].span_id = number.to_bytes(8)
    workspace.send(otlp.message(spans, {"service.name": service}))


SHAPES = {
    "leak": lambda t: 50 + t,
    "leak from a third on": lambda t: 50 + max(t - 70, 0),
    "leak under churn": lambda t: t // 2 + 300 * (t % 2),
    "warm-up": lambda t: min(t * 20, 400),
    "cache that fills late": lambda t: min(t, 170),
    "the same, under churn": lambda t: min(t, 170) + 30 * (t % 2),
    "cache that levels off": lambda t: int(300 * (1 - 0.975**t)),
    "two teeth": lambda t: t % 100,
    "three teeth": lambda t: t % 70,
    "one phase, given back": lambda t: t if t < 199 else 0,
    "one jump": lambda t: 10 + 200 * (t > 150),
}


def test_without_steps_growth_goes_by_time(workspace):
    for name, blocks_at in SHAPES.items():
        changes, blocks = [(200 * 10**9, 0, 1, "end")], 0
        for second in range(200):
            now = blocks_at(second)
            size = 100 if now > blocks else -100
            between = range(min(now, blocks), max(now, blocks))
            changes += [(second * 10**9, 1 + block, size, "p") for block in between]
            blocks = now
        send_changes(workspace, changes, name)
    found = workspace.sql("select service, path, round(bytes_per_second) from memory_growth")
    assert sorted(found) == [
        ("leak", "p", 100),
        ("leak from a third on", "p", 100),
        ("leak under churn", "p", 50),
    ]


def test_full_caches_of_mixed_sizes_do_not_grow_and_one_swelling_buffer_does(recording):
    chance, addresses = random.Random(1), itertools.count(1)
    caches = {f"cache {n}": collections.deque(maxlen=30 + n % 58) for n in range(200)}
    caches["buffer"] = collections.deque(maxlen=1)
    for step in range(1, 101):
        gputrail.step()
        for name, cache in caches.items():
            size = 10 * step if name == "buffer" else chance.randrange(1, 10_000)
            gputrail.register_allocation(address := next(addresses), size, name)
            if len(cache) == cache.maxlen:
                gputrail.unregister_allocation(cache[0])
            cache.append(address)
    assert recording.sql("select name, bytes_per_step from memory_growth") == [("buffer", 10)]


def test_what_was_live_at_the_peak_and_at_death_in_each_layer(workspace, command):
    workspace.python(
        """
        from tests.support.cuda import gpu
        gputrail.start(), gpu.initialise()
        with gputrail.range("setup"):
            for address, size, memory in [(0x1000, 4096, 3), (0x9000, 77, 2)]:
                call = gpu.call("cudaMalloc_v3020", "cuMemAlloc_v2")
                gpu.report(call, kind=gpu.ALLOC, address=address, bytes=size, to=memory)
            gputrail.register_allocation(0x1000, 100, "weights", device=0)
        with gputrail.range("forward"):
            gputrail.register_allocation(0x1100, 900, "activations", device=0)
        gputrail.unregister_allocation(0x1100)
        gputrail.register_allocation(0x1100, 5, "replaced", device=0)
        gputrail.register_allocation(0x1100, 30, "last", device=0)
        gputrail.flush()
        os.kill(os.getpid(), signal.SIGKILL)
        """,
        expect=-signal.SIGKILL,
        **on_stand_ins(),
    )
    assert workspace.sql(USAGE) == [
        (0, "driver", 4096, 4096, "events", 0, 0),
        (0, "registered", 130, 1000, "gauge", 0, 0),
        (None, "driver", 77, 77, "events", 0, 0),
    ]
    assert workspace.stored(HOLDERS) == [
        ("", "last", 0, 30),
        ("forward", "activations", 900, 0),
        ("setup", "Device", 4096, 4096),
        ("setup", "Pinned", 77, 77),
        ("setup", "weights", 100, 100),
    ]
    table, said = command("memory", "--show", "end", "-n", 1)
    names = [line.split()[-2] for line in table.splitlines()[2:]]
    assert (names, "do not add them up" in said) == (["Device", "weights", "Pinned"], True)


def test_the_gauge_shows_memory_from_before_the_recording(workspace, command):
    second = 10**9
    changes = [(0, 1, 10, "a", 1010), (1, 9, -300, "", 710), (second, 2, 500, "b", 1210)]
    send_changes(workspace, [*changes, (3 * second, 2, -500, "c"), (4 * second, 3, 5, "d")])
    assert workspace.sql(USAGE) == [(0, "registered", 715, 1210, "events", 700, 1)]
    assert workspace.stored(HOLDERS) == [
        ("a", "torch", 10, 10),
        ("b", "torch", 500, 0),
        ("d", "torch", 0, 5),
        (None, None, 700, 700),
    ]
    assert workspace.stored(
        "select live_bytes, peak_bytes from memory_timeline order by time_ns"
    ) == [
        (710, 1010),
        (1210, 1210),
        (710, 1210),
        (715, 715),
    ]
    assert workspace.stored(
        """select live_bytes, peak_bytes, peak_ns
           from memory_usage_where(since_ns := ?, until_ns := ?)""",
        T + 2 * second,
        T + 4 * second,
    ) == [(710, 1210, T + 2 * second)]
    table, said = command("memory", "--show", "timeline")
    assert (len(table.splitlines()), "before the recording" in said) == (6, True)


def test_without_addresses_or_a_gauge_the_figures_are_lower_bounds(workspace, command):
    send_changes(workspace, [(0, 0, 10, "a"), (1, 0, -50, ""), (2, 0, 7, "b")], addressed=False)
    assert workspace.sql(USAGE) == [(0, "registered", 7, 50, "events", None, 1)]
    assert workspace.stored(HOLDERS) == [(None, None, 50, 7)]
    _, said = command("memory", "--format", "csv")
    assert ("lower bounds" in said, "no addresses" in said) == (True, True)


def test_a_lost_batch_leaves_the_totals_right_and_is_told(recording, command):
    gputrail.register_allocation(1, 100, "gone"), gputrail.flush()
    kept = set(recording.batches())
    gputrail.unregister_allocation(1), gputrail.flush()
    for batch in set(recording.batches()) - kept:
        batch.unlink()
    gputrail.register_allocation(2, 7, "live"), gputrail.flush()
    assert recording.sql(USAGE) == [(None, "registered", 7, 100, "gauge", -100, 0)]
    said = command("memory", "--show", "end").err
    assert ("frees were lost" in said, "1 events (gap)" in said) == (True, True)


@pytest.mark.parametrize(("per_step", "growing"), [(0, []), (8, [(None, "torch", 8)])])
def test_an_allocators_readings_give_its_own_peak_and_growth(workspace, per_step, growing):
    spans = []
    for step in range(101):
        allocated = 1000 + step * per_step + 500 * (step % 3 == 1)
        figures = {"allocator": "torch", "allocated_bytes": allocated, "reserved_bytes": 4096}
        at = T + step * 10**9
        reading = otlp.span("gputrail.allocator", 0, at + 1, kind="sample", device=0, step=step)
        reading.attributes.extend(otlp.key_values(figures | {"peak_allocated_bytes": 3000}))
        spans += [reading, otlp.span("step", 10, at, kind="range", step=step)]
    workspace.send(otlp.message(spans))
    assert workspace.sql("select allocator, peak_bytes, peak_reserved_bytes from memory_usage") == [
        ("torch", 3000, 4096)
    ]
    found = workspace.stored("select path, allocator, round(bytes_per_step) from memory_growth")
    assert found == growing


def test_with_no_allocations_memory_says_where_they_come_from(workspace, command):
    workspace.send(otlp.message([otlp.span("r", 1, time.time_ns(), kind="range")]))
    done = command("memory", "--show", "timeline", "--format", "json")
    assert (done.out, "register_allocation()" in done.err) == ("[]\n", True)
