"""Labels, forks, and what is left when a process dies."""

import mmap
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import gputrail
from gputrail.schemas import native
from tests.support.workspace import wait_until


def test_labels_come_from_the_environment_and_arguments_win(workspace):
    variables = {
        "OTEL_SERVICE_NAME": "from-env",
        "OTEL_RESOURCE_ATTRIBUTES": " service.version = v%2C1,team=ml,broken,service.name=ignored",
        "RANK": "3",
        "SLURM_PROCID": "0",
    }
    first = workspace.python("gputrail.start(); print(os.getpid())", **variables)
    workspace.python("gputrail.start('given', 2, rank=0, attributes={'team': 'cv'})", **variables)
    workspace.python("gputrail.start()", OMPI_COMM_WORLD_RANK="7")
    from_env, given, unnamed = workspace.sql(
        "select service, version, rank, resource->>'team', host, pid, ended, sources"
        " from processes order by first_seen_ns"
    )
    assert from_env == (
        "from-env",
        "v,1",
        3,
        "ml",
        os.uname().nodename,
        int(first.stdout),
        "stopped",
        ["python", "stalls", "step_stacks"],
    )
    assert given[:4] == ("given", "2", 0, "cv")
    assert (unnamed[0][:4], *unnamed[1:3]) == ("job_", None, 7)


def test_a_second_start_only_relabels_later_events(recording):
    gputrail.mark("early")
    assert gputrail.start(version="2", spool=recording.folder / "elsewhere")
    gputrail.mark("late")
    assert recording.sql("select name, service, version from spans order by 1") == [
        ("early", "test", "1"),
        ("late", "test", "2"),
    ]
    assert recording.sql("select version, ended from processes") == [("2", None)]


def test_a_forked_child_records_as_a_process_of_its_own(workspace):
    workspace.python("""
        gputrail.start(service="forks")
        gputrail.step()
        gputrail.mark("once")
        with gputrail.range("across the fork"):
            child = os.fork()
            with gputrail.range("work"): pass
        if child == 0:
            os._exit(0)
        os.waitpid(child, 0)
    """)
    assert workspace.sql(
        "select ended, p.service, path, step from spans join processes p using (process)"
        " order by all"
    ) == [
        ("recovered", "forks", "work", None),
        ("stopped", "forks", "", 1),
        ("stopped", "forks", "across the fork", 1),
        ("stopped", "forks", "across the fork/work", 1),
    ]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_workers_lose_nothing(workspace, method):
    workspace.python(f"""
        import multiprocessing
        def work(count):
            if "{method}" != "fork": gputrail.start()
            for _ in range(count):
                with gputrail.range("task"): pass
        if __name__ == "__main__":
            gputrail.start()
            with multiprocessing.get_context("{method}").Pool(3, maxtasksperchild=1) as pool:
                pool.map(work, [5000] * 6, chunksize=1)
    """)
    assert workspace.one("select count(*), count(distinct process) from spans") == (30_000, 6)
    assert workspace.sql("from losses") == []


def test_forking_while_other_threads_record_hangs_nobody(workspace):
    workspace.python("""
        import threading
        gputrail.start()
        def busy():
            for i in range(200_000):
                with gputrail.range(f"name {i % 5000}"): pass
        thread = threading.Thread(target=busy, daemon=True)
        thread.start()
        for _ in range(30):
            if (child := os.fork()) == 0:
                gputrail.mark("child")
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    """)
    assert workspace.one("select count(distinct process) from spans where name = 'child'") == 30


def test_a_parent_frees_its_dead_childrens_rings_with_no_reader(workspace):
    workspace.python("""
        gputrail.start()
        if os.fork() == 0: gputrail.mark("child"), os._exit(0)
        os.wait()
    """)
    processes = [folder.name for folder in workspace.spool.iterdir() if folder.is_dir()]
    assert len(processes) == 2
    assert not [*workspace.spool.glob("*/rings"), *workspace.spool.glob("*/lock")]
    assert not [name for name in processes if Path(f"/dev/shm/gputrail-{name}.rings").exists()]


@pytest.mark.parametrize("ring_dir", ["", "spool"])
@pytest.mark.parametrize(
    "death", ["os.kill(os.getpid(), signal.SIGKILL)", "os.execv('/bin/true', ['true'])"]
)
def test_recovery_continues_where_the_drain_thread_stopped(workspace, death, ring_dir):
    workspace.python(
        f"""
        gputrail.start()
        gputrail.set_thread_name("trainer"), gputrail.step()
        gputrail.push_range("epoch")
        with gputrail.range("step", batch=8):
            gputrail.register_allocation(1, 64, "early")
            with gputrail.range("published"): time.sleep(0.01)
            gputrail.flush()
            with gputrail.range("only in the ring"): time.sleep(0.01)
            gputrail.unregister_allocation(1)
        {death}
        """,
        expect=None,
        GPUTRAIL_RING_DIR=ring_dir,
    )
    assert workspace.sql(
        "select path, unfinished, bytes, attributes from spans order by span_id"
    ) == [
        ("epoch", True, 64, None),
        ("epoch/step", False, 64, '{"batch":8}'),
        ("epoch/step", False, 64, None),
        ("epoch/step/published", False, 0, None),
        ("epoch/step/only in the ring", False, 0, None),
        ("epoch/step", False, 64, None),
    ]
    assert workspace.sql("select distinct thread_name, step from spans") == [("trainer", 1)]
    times = {
        name: rest for name, *rest in workspace.sql("select name, duration_ns, self_ns from spans")
    }
    assert times["only in the ring"][0] >= 9_900_000
    assert (
        times["step"][1] == times["step"][0] - times["published"][0] - times["only in the ring"][0]
    )
    assert workspace.one("select ended from processes") == "recovered"
    assert list(workspace.spool.glob("*/*")) == []


# It notes in a shared file how many ranges it has finished, after each one.
COUNTING = """
    import mmap
    progress = memoryview(mmap.mmap(os.open("{progress}", os.O_RDWR), 8)).cast("q")
    gputrail.start()
    with gputrail.range("job"):
        for i in range(1, 2_000_000):
            with gputrail.range("work", i=i): pass
            progress[0] = i
            if i % 4000 == 0: time.sleep(0.002)
"""


def start_counting(workspace, **variables):
    file = workspace.folder / "progress"
    file.write_bytes(bytes(8))
    with file.open("r+b") as opened:
        progress = memoryview(mmap.mmap(opened.fileno(), 8)).cast("q")
    script = workspace.script(COUNTING.format(progress=file))
    return workspace.start([sys.executable, script], **variables), progress


def assert_each_counted_once(workspace, process, finished):
    stored, distinct, lost = workspace.one(
        "select count(*), count(distinct attributes),"
        " (select coalesce(sum(events), 0) from losses join processes using (process)"
        "  where pid = $1)"
        " from spans where name = 'work' and pid = $1",
        process.pid,
    )
    assert stored == distinct
    assert stored + lost - finished in (0, 1)  # one more may have begun
    assert workspace.stored("from losses where reason != 'ring_full'") == []


def test_sigkill_at_any_moment_loses_and_doubles_nothing(workspace):
    chance = random.Random(1)
    for _ in range(6):
        process, progress = start_counting(workspace)
        goal = chance.randrange(1, 100_000)
        while progress[0] < goal and process.poll() is None:
            time.sleep(0.001)
        process.kill(), process.wait()
        assert progress[0] >= goal
        assert_each_counted_once(workspace, process, progress[0])


@pytest.fixture(scope="module")
def killer(tmp_path_factory):
    library = tmp_path_factory.mktemp("killer") / "killer.so"
    source = Path(__file__).with_name("killer.cpp")
    subprocess.run(["c++", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return str(library)


# Sealing is write, checkpoint (a write too), rename: six moments, one before and after each.
@pytest.mark.parametrize("moment", range(6))
def test_dying_at_each_step_of_sealing_and_then_of_recovery(workspace, killer, moment):
    process, progress = start_counting(workspace, LD_PRELOAD=killer, KILL_AT=str(30 + moment))
    assert process.wait(60) == -signal.SIGKILL
    assert progress[0] > 0
    recover = "from gputrail.schemas import native\n"
    recover += "native.recover(os.fsencode(os.environ['GPUTRAIL_SPOOL']))"
    workspace.python(recover, expect=-signal.SIGKILL, LD_PRELOAD=killer, KILL_AT=str(moment))
    assert_each_counted_once(workspace, process, progress[0])
    assert workspace.sql("select ended from processes") == [("recovered",)]
    assert workspace.one("select count(*) from spans where name = 'job' and unfinished") == 1


@pytest.mark.parametrize("moment", range(8))
def test_dying_inside_start_leaves_no_rings_and_no_false_loss(workspace, killer, moment):
    source = "gputrail.start(); gputrail.flush()"
    workspace.python(source, expect=-signal.SIGKILL, LD_PRELOAD=killer, KILL_AT=str(moment))
    processes = [folder.name[:32] for folder in workspace.spool.iterdir()]
    for folder in workspace.spool.glob("*.new"):
        os.utime(folder, (0, 0))
    assert workspace.sql("from losses") == []
    assert not [folder for folder in workspace.spool.iterdir() if folder.is_dir()]
    assert not [name for name in processes if Path(f"/dev/shm/gputrail-{name}.rings").exists()]


def kill_after_flush(workspace):
    source = "gputrail.start('doomed'); gputrail.mark('kept'); gputrail.flush(); os._exit(0)"
    workspace.python(source, GPUTRAIL_RING_DIR="spool")
    (rings,) = workspace.spool.glob("*/rings")
    return rings


def test_rings_that_are_gone_are_waited_for_and_then_reported(workspace):
    rings = kill_after_flush(workspace)
    rings.unlink()
    assert workspace.sql("select ended from processes") == [(None,)]
    os.utime(rings.parent, (0, time.time() - 3600))
    assert workspace.sql("select service, reason, events from losses") == [
        ("doomed", "rings_lost", None)
    ]
    assert workspace.one("select ended, events_stored from processes") == ("lost", 1)


def set_format(rings, version):
    with rings.open("r+b") as file:
        file.seek(8)
        file.write(version.to_bytes(4, sys.byteorder))


@pytest.mark.parametrize(
    ("version", "cause"), [(native.RING_FORMAT + 1, "a newer gputrail"), (2, "no release")]
)
def test_rings_of_another_format_are_left_whole(workspace, caplog, version, cause):
    rings = kill_after_flush(workspace)
    set_format(rings, version)
    before = rings.read_bytes()
    assert workspace.sql("from losses") == []
    assert f"{rings} has format {version}" in caplog.text
    assert cause in caplog.text
    assert rings.read_bytes() == before

    set_format(rings, native.RING_FORMAT)
    assert workspace.sql("select ended from processes") == [("recovered",)]


@pytest.mark.parametrize(
    "damage", [lambda rings: rings.write_bytes(b"not rings"), lambda rings: set_format(rings, 0)]
)
def test_damaged_rings_are_reported(workspace, damage):
    damage(kill_after_flush(workspace))
    assert workspace.sql("select reason from losses") == [("rings_lost",)]


def test_a_spool_deleted_under_a_live_process_shows_as_a_gap(recording):
    for _ in range(5):
        gputrail.mark("deleted")
    gputrail.flush()
    shutil.rmtree(recording.spool)
    gputrail.mark("kept")
    assert recording.sql("select name from spans") == [("kept",)]
    assert recording.sql("select reason, events from losses") == [("gap", 5)]


def test_threads_that_start_at_once_make_one_process(workspace):
    workspace.python("""
        import threading
        sys.setswitchinterval(1e-6)
        for run in range(20):
            threads = [threading.Thread(target=gputrail.start) for _ in range(4)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
            gputrail.mark("m"), gputrail.start(version="relabelled"), gputrail.stop()
    """)
    assert workspace.one("select count(*) from processes") == 20
    assert workspace.sql("from losses") == []


@pytest.mark.heavy  # it waits for a heartbeat
def test_a_hung_process_shows_where_each_thread_is(workspace):
    hangs = """
        import ctypes, threading
        gputrail.start(), gputrail.step(7)
        waiting = threading.Event()
        def load():
            with gputrail.range("load"): waiting.set(), threading.Event().wait()
        threading.Thread(target=load, name="loader").start(), waiting.wait()
        with gputrail.range("step"), gputrail.range("all_reduce"):
            ctypes.PyDLL(None).sleep(600)  # with the GIL
    """
    hung = workspace.start([sys.executable, workspace.script(hangs)])
    where = "select thread_name, path, step from open_ranges where open_ns > 1e9 order by path"
    wait_until(lambda: len(workspace.sql(where)) == 2)
    assert workspace.sql(where) == [("loader", "load", 7), ("MainThread", "step/all_reduce", 7)]
    hung.terminate(), hung.wait()
    assert workspace.sql("from open_ranges") == []
    assert workspace.one("select count(*) from spans where unfinished") == 3
