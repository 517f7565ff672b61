import asyncio
import contextvars
import inspect
import threading
import time
import weakref

import pytest

import gputrail

MS = 1_000_000


def test_interleaved_tasks_each_keep_their_own_nesting_and_times(recording):
    async def request(name, pause):
        with gputrail.range(name):
            await asyncio.sleep(0)
            with gputrail.range("wait", pause=pause):
                await asyncio.sleep(pause)
                gputrail.mark("woke")
                gputrail.register_allocation(hash(name), 10, "buffer")

    async def main():
        with gputrail.range("gather"):
            await asyncio.gather(request("a", 0.06), request("b", 0.01), request("c", 0.03))

    with gputrail.range("serve"):
        asyncio.run(main())

    waits = {f"serve/gather/{name}/wait" for name in "abc"}
    assert set(recording.paths()) == {"serve", "serve/gather", *waits, *(w[:-5] for w in waits)}
    assert {
        path for (path,) in recording.sql("select path from spans where kind = 'marker'")
    } == waits
    for pause, duration in recording.sql(
        "select attributes->>'pause', duration_ns from spans where name = 'wait'"
    ):
        assert duration >= float(pause) * 0.99e9
    own, total, allocated = recording.one(
        "select self_ns, duration_ns, bytes from spans where name = 'gather'"
    )
    assert (0 <= own <= total - 59 * MS, allocated) == (True, 30)


def test_a_task_belongs_to_the_range_in_which_it_was_created(recording):
    async def background():
        with gputrail.range("background"):
            pass

    async def main():
        with gputrail.range("main"):
            with gputrail.range("ended by then"):
                task = asyncio.create_task(background())
            with gputrail.range("unrelated"):
                await task
                await asyncio.to_thread(gputrail.range("in thread")(time.time))

    asyncio.run(main())
    assert {"main/background", "main/unrelated/in thread"} <= set(recording.paths())


def test_push_and_pop_and_a_shared_range_follow_the_task(recording):
    shared = gputrail.range("shared")

    async def work(name, pause):
        gputrail.push_range(name)
        with shared:
            await asyncio.sleep(pause)
        gputrail.pop_range()

    async def main():
        await asyncio.gather(work("short", 0.001), work("long", 0.05))

    asyncio.run(main())
    ends = recording.sql("select path from spans order by start_ns + duration_ns")
    assert ends == [("short/shared",), ("short",), ("long/shared",), ("long",)]


def test_a_decorated_coroutine_is_timed_while_it_runs_and_may_be_cancelled(recording):
    @gputrail.range("job")
    async def job(pause):
        await asyncio.sleep(pause)
        return pause

    async def main():
        doomed = asyncio.create_task(job(60))
        results = await asyncio.gather(*(job(0.01) for _ in range(500)))
        doomed.cancel()
        await asyncio.wait([doomed])
        return results

    assert inspect.iscoroutinefunction(job)
    assert asyncio.run(main()) == [0.01] * 500
    assert recording.paths() == {"job": 501}
    assert recording.one("select min_time_ns >= 9e6, error_count from node_stats") == (True, 1)


def test_plain_code_that_uses_contexts_still_nests(recording):
    def work():
        with gputrail.range("outer"):
            contextvars.ContextVar("first use on this thread").set(1)
            with gputrail.range("middle"):
                contextvars.Context().run(gputrail.range("inner")(time.time))

    thread = threading.Thread(target=work)
    thread.start(), thread.join()
    assert recording.paths() == {"outer": 1, "outer/middle": 1, "outer/middle/inner": 1}


def test_a_generator_is_one_span_that_its_consumer_is_not_inside(recording):
    @gputrail.range("loader")
    def loader():
        for item in range(3):
            time.sleep(0.002)
            with gputrail.range("held across the yield"):
                yield item
                gputrail.mark("back")

    with gputrail.range("epoch"):
        for _ in loader():
            with gputrail.range("train"):
                gputrail.register_allocation(1, 100)
                time.sleep(0.02)

    held = "epoch/loader/held across the yield"
    assert recording.paths() == {"epoch": 1, "epoch/loader": 1, held: 3, "epoch/train": 3}
    assert recording.sql("select distinct path from spans where kind = 'marker'") == [(held,)]
    total, own, allocated = recording.one(
        "select duration_ns, self_ns, bytes from spans where name = 'loader'"
    )
    training = recording.one("select total_time_ns from node_stats where name = 'train'")
    assert (6 * MS <= own <= total - training, allocated) == (True, 0)
    everyones, epoch = recording.one("select sum(self_ns), max(duration_ns) from spans")
    assert everyones == pytest.approx(epoch, rel=0.02)  # no time is two ranges' own


def test_a_decorated_generator_sends_throws_returns_and_closes(recording):
    closed = []

    @gputrail.range("echo")
    def echo():
        try:
            sent = yield "first"
            try:
                yield sent
            except KeyError:
                yield "caught"
            return "result"
        finally:
            closed.append(True)

    assert inspect.isgeneratorfunction(echo)
    whole, dropped, failing = echo(), echo(), echo()
    assert [next(whole), whole.send("sent"), whole.throw(KeyError())] == ["first", "sent", "caught"]
    with pytest.raises(StopIteration, match="result"):
        next(whole)
    next(dropped), next(failing), dropped.close()
    with pytest.raises(ZeroDivisionError):
        failing.throw(ZeroDivisionError())
    assert closed == [True] * 3
    assert recording.sql("select path, status from spans order by span_id") == [
        ("echo", None),
        ("echo", None),
        ("echo", "error"),
    ]


def test_a_decorated_generator_does_not_keep_what_it_yielded_alive(recording):
    class Batch:
        pass

    batches = gputrail.range("loader")(lambda: (yield Batch()))()
    yielded = weakref.ref(next(batches))
    assert yielded() is None


def test_a_decorated_async_generator(recording):
    @gputrail.range("tokens")
    async def tokens(count):
        for token in range(count):
            with gputrail.range("decode"):
                await asyncio.sleep(0.001)
            yield token

    async def client(name):
        with gputrail.range(name):
            async for _ in tokens(3):
                with gputrail.range("send"):
                    await asyncio.sleep(0)
            abandoned = tokens(3)
            await anext(abandoned)
            await abandoned.aclose()

    async def main():
        await asyncio.gather(client("a"), client("b"))

    assert inspect.isasyncgenfunction(tokens)
    asyncio.run(main())
    each = {"": 1, "/tokens": 2, "/tokens/decode": 4, "/send": 3}
    assert recording.paths() == {
        name + path: count for name in "ab" for path, count in each.items()
    }


def test_a_block_may_end_on_another_thread_and_out_of_order(recording):
    def stream(name):
        with gputrail.range(name):
            yield

    first, second = stream("first"), stream("second")
    next(first), next(second)
    thread = threading.Thread(target=next, args=(first, None))
    thread.start(), thread.join()
    next(second, None)
    with gputrail.range("after"):
        pass
    ends = recording.sql("select path, unfinished from spans order by start_ns + duration_ns")
    assert ends == [("first", False), ("first/second", False), ("after", False)]


def test_a_generators_clean_up_is_inside_it_and_may_fail(recording):
    @gputrail.range("loader")
    def loader():
        try:
            yield
        finally:
            with gputrail.range("clean up"):
                raise OSError

    batches = loader()
    next(batches)
    with pytest.raises(OSError, match=r"^$"):
        batches.close()
    assert dict(recording.sql("select path, status from spans")) == {
        "loader": "error",
        "loader/clean up": "error",
    }


def test_the_loop_closes_an_abandoned_async_generator_once(recording):
    troubles, kept = [], []

    @gputrail.range("stream")
    async def stream():
        try:
            yield
        finally:
            await asyncio.sleep(0.001)
            kept.append("closed")

    async def main():
        asyncio.get_running_loop().set_exception_handler(
            lambda _, context: troubles.append(context)
        )
        kept.append(stream())
        await anext(kept[0])

    asyncio.run(main())
    assert (troubles, kept[1:]) == ([], ["closed"])
    assert recording.sql("select name, unfinished, status from spans") == [("stream", False, None)]


def test_a_spare_pop_in_one_task_leaves_anothers_range_alone(recording):
    async def owner():
        gputrail.push_range("owned")
        await asyncio.sleep(0.001)
        gputrail.mark("still inside")
        gputrail.pop_range()

    async def stray():
        gputrail.pop_range()

    async def main():
        await asyncio.gather(owner(), stray())

    asyncio.run(main())
    assert recording.sql("select path, unfinished from spans") == [("owned", False)] * 2


def test_a_task_that_outlives_its_parent_goes_on_under_the_grandparent(recording):
    @gputrail.range("background")
    async def background():
        await asyncio.sleep(0.05)
        gputrail.register_allocation(1, 5000)

    async def main():
        with gputrail.range("request"):
            with gputrail.range("launch"):
                task = asyncio.create_task(background())
                await asyncio.sleep(0)
            await task

    asyncio.run(main())
    size, covered = recording.one(
        "select bytes, duration_ns - self_ns from spans where name = 'request'"
    )
    assert (size, covered >= 49 * MS) == (5000, True)
