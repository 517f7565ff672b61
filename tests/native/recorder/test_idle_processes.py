"""A process that never records costs next to nothing, and stays out of the reports."""

import sys

import pytest

from tests.support.workspace import GPUTRAIL

WORKERS = """
    import glob, multiprocessing

    def work(ready, done, records):
        ready.wait(), done.wait()
        if records:
            with gputrail.range("first"):
                for _ in range(50_000):
                    with gputrail.range("burst"): pass

    def ring_bytes():
        rings = glob.glob(os.environ["GPUTRAIL_SPOOL"] + "/*/rings")
        return sum(os.stat(ring).st_blocks * 512 for ring in rings)

    if __name__ == "__main__":
        gputrail.mark("parent")
        count, context = int(sys.argv[2]), multiprocessing.get_context(sys.argv[1])
        ready, done = context.Barrier(count + 1), context.Event()
        alone = ring_bytes()
        workers = [context.Process(target=work, args=(ready, done, n == 0)) for n in range(count)]
        for worker in workers: worker.start()
        ready.wait()
        print(ring_bytes() - alone)
        done.set()
        for worker in workers: worker.join()
"""


@pytest.mark.parametrize(("method", "count"), [("fork", 32), ("spawn", 4)])
def test_idle_workers_take_no_memory_and_one_that_wakes_loses_nothing(workspace, method, count):
    done = workspace.cli("run", "--", sys.executable, workspace.script(WORKERS), method, count)
    assert 0 < int(done.stdout) <= count * 16_384
    assert workspace.sql("select events_stored from processes order by 1") == [(1,), (50_001,)]
    assert workspace.stored("from losses") == []
    assert workspace.one("select path from node_windows where name = 'burst' group by 1") == (
        "first/burst"
    )
    assert [path for path in workspace.spool.iterdir() if path.is_dir()] == []


def test_threads_that_wake_a_fork_together_lose_nothing(workspace):
    workspace.python("""
        import threading
        gputrail.start()
        for _ in range(10):
            if (child := os.fork()) == 0:
                together = threading.Barrier(4)
                def work():
                    together.wait()
                    with gputrail.range("r"): pass
                threads = [threading.Thread(target=work) for _ in range(4)]
                for thread in threads: thread.start()
                for thread in threads: thread.join()
                os._exit(0)
            os.waitpid(child, 0)
    """)
    assert (workspace.paths(), workspace.stored("from losses")) == ({"r": 40}, [])


def test_a_process_that_calls_start_is_stored_before_it_has_events(workspace):
    workspace.cli("run", "--", sys.executable, workspace.script("gputrail.start('named')"))
    assert workspace.sql("select service from processes") == [("named",)]


@pytest.mark.parametrize(
    "trouble",
    [
        "resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))",
        "[os.unlink(os.path.realpath(rings)) for rings in glob.glob(spool + '/*/rings')]",
    ],
)
def test_the_first_event_needs_no_descriptor_and_no_file(workspace, trouble):
    script = workspace.script(f"""
        import glob, resource
        spool, limits = os.environ["GPUTRAIL_SPOOL"], resource.getrlimit(resource.RLIMIT_NOFILE)
        time.sleep(0.3)
        {trouble}
        with gputrail.range("first"): resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    """)
    workspace.cli("run", "--", sys.executable, script)
    assert workspace.paths() == {"first": 1}


def test_a_crash_before_the_first_event_is_stored_with_its_type(workspace):
    workspace.run([*GPUTRAIL, "run", "--", sys.executable, "-c", "import no_such_module"], 1)
    assert workspace.sql("select exception from runs") == [("ModuleNotFoundError",)]
