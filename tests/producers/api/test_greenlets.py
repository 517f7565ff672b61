"""Each greenlet has its own nesting, as each thread has."""

import pytest

REQUESTS = """
    {before}
    import gevent
    gputrail.start()

    @gputrail.range("rows")
    def rows():
        for _ in range(2):
            gevent.sleep(0.01)
            yield

    def handle(name):
        gputrail.pop_range()  # it has pushed nothing
        with gputrail.range(name):
            gputrail.push_range("query")
            gevent.sleep(0.05)
            gputrail.mark("answered")
            gputrail.pop_range()
            list(rows())
        gputrail.mark("idle")

    gputrail.push_range("main")
    greenlets = [gevent.spawn(handle, name) for name in "abab"]
    gevent.sleep(0.01)
    with gputrail.range("meanwhile"): gevent.joinall(greenlets)
    gputrail.pop_range()
"""


@pytest.mark.parametrize("before", ["", "from gevent import monkey; monkey.patch_all()"])
def test_greenlets_that_take_turns_have_their_own_paths_and_self_times(workspace, before):
    assert workspace.python(REQUESTS.format(before=before)).stderr == ""
    inner = {f"{name}{rest}": 2 for name in "ab" for rest in ("", "/query", "/rows")}
    assert workspace.paths() == {"main": 1, "main/meanwhile": 1} | inner
    assert workspace.stored(
        "select distinct name, coalesce(path, '') from spans where kind = 'marker' order by all"
    ) == [("answered", "a/query"), ("answered", "b/query"), ("idle", "")]
    assert (
        workspace.stored(
            """select parent.path from spans as parent
           left join spans as child on child.parent_span_id = parent.span_id
           where parent.kind = 'range' and parent.name in ('query', 'meanwhile', 'main')
           group by parent.path, parent.span_id, parent.self_ns, parent.duration_ns
           having parent.self_ns != parent.duration_ns - coalesce(sum(child.duration_ns), 0)"""
        )
        == []
    )
