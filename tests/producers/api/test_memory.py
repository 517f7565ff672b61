import queue
import threading

import gputrail


def test_allocations_count_in_each_enclosing_range(recording):
    for size in (1024, 2048):
        with gputrail.range("outer"):
            gputrail.register_allocation(1, 1, "small")
            with gputrail.range("inner"):
                gputrail.register_allocation(2, size, "large")
            with gputrail.range("frees"):
                gputrail.unregister_allocation(2)
    assert recording.sql(
        "select name, memory_allocated, peak_memory from node_stats order by 1"
    ) == [
        ("frees", 0, 0),
        ("inner", 3072, 2048),
        ("outer", 3074, 2049),
    ]


def test_reused_addresses_unmatched_frees_and_gauges(recording):
    top = 2**64 - 1
    gputrail.unregister_allocation(5)
    gputrail.register_allocation(top, 100, "freed", device=0)
    gputrail.register_allocation(0, 7, "other device", device=1)
    gputrail.unregister_allocation(top)
    gputrail.register_allocation(top, 200, "never freed", device=0)
    gputrail.register_allocation(top, 300, "live", device=0)
    assert recording.sql("select kind, name, bytes, in_use_bytes from spans order by span_id") == [
        ("free", "(unknown)", None, None),
        ("alloc", "freed", 100, 100),
        ("alloc", "other device", 7, 7),
        ("free", "freed", 100, 0),
        ("alloc", "never freed", 200, 200),
        ("alloc", "live", 300, 300),
    ]
    assert recording.sql(
        "select name, address, device, freed_ns >= allocated_ns from allocations order by bytes"
    ) == [
        ("other device", "0" * 16, 1, None),
        ("freed", "f" * 16, 0, True),
        ("never freed", "f" * 16, 0, True),
        ("live", "f" * 16, 0, None),
    ]


def test_one_address_passed_between_threads_is_ordered_process_wide(recording):
    rounds, allocated, freed = 3000, queue.SimpleQueue(), queue.SimpleQueue()

    def free_each():
        for _ in range(rounds):
            freed.put(gputrail.unregister_allocation(allocated.get()))

    thread = threading.Thread(target=free_each)
    thread.start()
    for size in range(1, rounds + 1):
        gputrail.register_allocation(0xBEEF, size)
        allocated.put(0xBEEF), freed.get()
    thread.join()
    frees = recording.sql(
        "select bytes, in_use_bytes from spans where kind = 'free' order by span_id"
    )
    assert frees == [(size, 0) for size in range(1, rounds + 1)]
    assert recording.one("select count(freed_ns) from allocations") == rounds
