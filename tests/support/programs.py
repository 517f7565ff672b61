"""Recorded programs that several tests share."""

# Uses every kind of event. It prints how many it recorded.
EVERYTHING = """
    import random, threading
    gputrail.start(service="job", version="v1")
    rounds, recorded = int(os.environ.get("ROUNDS", 300)), []

    def work(seed):
        chance = random.Random(seed)
        gputrail.set_thread_name(f"worker {seed} é")
        for i in range(rounds):
            with gputrail.range("outer", color="red", batch=i % 7, tags=["a", 1.5, True]):
                flops, size = chance.randrange(10**12), chance.randrange(2**40)
                with gputrail.range(f"inner{i % 5}", flops=flops, cache_misses=i):
                    sum(range(chance.randrange(2000)))
                    gputrail.register_allocation(seed << 32 | i, size, "buffer", 0)
                gputrail.mark("tick")
                gputrail.unregister_allocation(seed << 32 | i)
            try:
                with gputrail.range("fails"):
                    gputrail.message(f"round {i}")
                    raise KeyError(i)
            except KeyError:
                recorded.append(7)
            if seed == 0 and i % 100 == 0:
                gputrail.step()
                gputrail.flush()

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
    for thread in threads: thread.start()
    for thread in threads: thread.join()
    gputrail.push_range("left open")
    print(sum(recorded) + 1)
"""

# Loses events in each way that a recorder can. It prints how many it recorded.
LOSSY = """
    import glob
    gputrail.start(service="lossy")
    gputrail.flush()
    folder = os.path.dirname(glob.glob(os.environ["GPUTRAIL_SPOOL"] + "/*/lock")[0])

    # A pipe where the next batches go hangs the drain thread, as a frozen disk would.
    pipes = [f"{folder}/{number:012}.tmp" for number in range(1, 9)]
    for pipe in pipes: os.mkfifo(pipe)
    for _ in range(100_000):
        with gputrail.range("outer"), gputrail.range("inner"): pass
    for address in range(2000): gputrail.register_allocation(address, 1)
    while gputrail.flush(0.2): pass
    for pipe in pipes:
        try:
            reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
            os.unlink(pipe)
        except FileNotFoundError: pass
    gputrail.flush(), gputrail.flush()

    gputrail.register_allocation(2000, 1, "after the drops")
    for _ in range(4200): gputrail.push_range("deep")
    for _ in range(4200): gputrail.pop_range()
    for _ in range(30):
        gputrail.flush()
        for _ in range(50): gputrail.message("x" * 4000)
    print(200_000 + 2001 + 4200 + 1500)
"""
LOSSY_LIMITS = {"GPUTRAIL_RING_BYTES": "1MB", "GPUTRAIL_SPOOL_BYTES": "6MB"}

FOLDS = """
    os.environ["GPUTRAIL_EVENT_BUDGET"] = "2"
    gputrail.start("folds")
    for step in range(30):
        gputrail.step()
        with gputrail.range("outer", flops=3), gputrail.range("inner", device=1): pass
        if step == 12: gputrail.trigger_capture()
"""
