"""A recording belongs to the store or the broker that it was made for."""

import fcntl
import os
import shutil
import socket
import sys

import pytest

import gputrail
from tests.support.live import start_daemon, terminate
from tests.support.workspace import GPUTRAIL, wait_until

NAMES = "sql", "select name from spans order by 1"


def record(workspace, name, **variables):
    workspace.python(f"gputrail.start(); gputrail.mark({name!r})", **variables)


def query(workspace, *flags, **variables):
    done = workspace.cli(*NAMES, "--format", "csv", *flags, expect=None, **variables)
    return (done.stdout.split()[1:] if done.returncode == 0 else None), done.stderr


@pytest.fixture
def defaults(workspace, monkeypatch):
    """No store and no spool is named."""
    for name in ("GPUTRAIL_STORE", "GPUTRAIL_SPOOL", "XDG_STATE_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(workspace.folder))
    workspace.spool = workspace.folder / f".local/state/gputrail/spool-{socket.gethostname()}"
    workspace.store = workspace.folder / ".local/share/gputrail/store"
    return workspace


@pytest.mark.parametrize("is_named", [True, False])
def test_a_query_of_another_store_takes_nothing_and_says_so(request, workspace, is_named):
    if not is_named:
        request.getfixturevalue("defaults")
    record(workspace, "mine")
    other = workspace.folder / "other"
    for found, said in [
        query(workspace, GPUTRAIL_STORE=str(other)),
        query(workspace, "--store", other),
    ]:
        assert (found, str(workspace.store) in said, "ingest --once" in said) == (None, True, True)
    with pytest.raises(gputrail.GputrailError, match="there is no store"):
        gputrail.open_store(other)
    assert not other.exists()
    assert query(workspace) == (["mine"], "")


def test_two_jobs_on_one_spool_each_reach_their_own_store(workspace):
    record(workspace, "first")
    record(workspace, "second", GPUTRAIL_STORE="relative")
    assert query(workspace)[0] == ["first"]
    assert query(workspace, "--store", workspace.folder / "relative") == (["second"], "")
    assert [path for path in workspace.spool.iterdir() if path.is_dir()] == []


def test_ingest_once_moves_a_live_job_whole(workspace):
    source = "gputrail.start(); gputrail.mark('a'); print(gputrail.flush()); input()"
    script = workspace.script(source + "; gputrail.mark('b')")
    job = workspace.start([sys.executable, "-u", script])
    job.stdout.readline()
    other = workspace.folder / "other"
    assert str(workspace.store) in workspace.cli("ingest", "--once", "--store", other).stderr
    job.communicate("\n")
    assert query(workspace, "--store", other) == (["a", "b"], "")


def test_a_recording_for_kafka_is_not_taken_by_a_query(workspace):
    address = workspace.dead_address()
    record(workspace, "fleet", GPUTRAIL_KAFKA=address)
    found, said = query(workspace)
    assert (found, address in said, len(workspace.batches()) > 0) == (None, True, True)


@pytest.mark.parametrize("once", [["--once"], []])
def test_after_a_failed_ship_a_query_leaves_the_hosts_recordings(defaults, once):
    record(defaults, "before")
    address = defaults.dead_address()
    defaults.cli("ship", *once, "--kafka", address, "--kafka-timeout-seconds", 1, expect=1)
    record(defaults, "after")
    said = defaults.cli("run", "--", sys.executable, defaults.script("gputrail.mark('run')")).stderr
    assert "no shipper is running" in said
    found, said = query(defaults)
    assert (found, address in said) == (None, True)

    defaults.cli("ingest", "--once")
    record(defaults, "local")
    assert query(defaults) == (["after", "before", "local", "run"], "")


def test_a_running_ingest_takes_the_recordings_that_name_no_store(defaults):
    defaults.store, named = defaults.folder / "served", defaults.folder / "named"
    record(defaults, "named", GPUTRAIL_STORE=str(named))
    worker = start_daemon(defaults, "ingest", GPUTRAIL_STORE=str(defaults.store))
    wait_until((defaults.spool / "destination").exists)
    record(defaults, "started")
    defaults.cli("run", "--", sys.executable, defaults.script("gputrail.mark('run')"))
    assert query(defaults)[0] is None
    wait_until(lambda: len(defaults.stored("from spans")) == 2)
    assert str(named) in terminate(worker)

    record(defaults, "later")
    assert query(defaults)[0] == ["later"]
    assert query(defaults, "--store", named)[0] == ["named"]


def test_a_shipper_that_starts_after_a_bare_run_gets_its_job(defaults):
    script = defaults.script("print(flush=True), input(), gputrail.mark('m')")
    run = defaults.start([*GPUTRAIL, "run", "--", sys.executable, script])
    run.stdout.readline()
    defaults.cli("ship", "--kafka", defaults.dead_address(), "--kafka-timeout-seconds", 1, expect=1)
    run.communicate("\n")
    assert not query(defaults)[0]
    defaults.cli("ingest", "--once")
    assert query(defaults)[0] == ["m"]


def test_a_bare_run_stores_a_job_that_has_another_home(defaults):
    job = ["env", "HOME=/elsewhere", sys.executable, defaults.script("gputrail.mark('m')")]
    defaults.cli("run", "--", *job)
    assert defaults.stored("select name from spans") == [("m",)]


def test_a_killed_ingest_leaves_no_claim(defaults):
    worker = start_daemon(defaults, "ingest", GPUTRAIL_STORE=str(defaults.folder / "served"))
    wait_until((defaults.spool / "destination").exists)
    worker.kill(), worker.wait()
    record(defaults, "started")
    defaults.cli("run", "--", sys.executable, defaults.script("gputrail.mark('run')"))
    assert query(defaults) == (["run", "started"], "")


def test_ingest_once_leaves_the_job_of_a_live_run(workspace):
    theirs = workspace.folder / "theirs"
    script = workspace.script("gputrail.mark('theirs'); print(gputrail.flush()); input()")
    run = workspace.start([*GPUTRAIL, "run", "--store", theirs, sys.executable, "-u", script])
    run.stdout.readline()
    record(workspace, "mistyped", GPUTRAIL_STORE="typo")
    workspace.cli("ingest", "--once")
    run.communicate("\n")
    assert (query(workspace)[0], query(workspace, "--store", theirs)[0]) == (
        ["mistyped"],
        ["theirs"],
    )


def test_a_login_in_an_address_is_not_written_to_the_spool(workspace):
    record(workspace, "m", GPUTRAIL_KAFKA="me:hunter2@b:1", GPUTRAIL_STORE="s3://me:hunter2@b/p")
    assert all(b"hunter2" not in file.read_bytes() for file in workspace.spool.glob("*/*"))


def test_a_suspended_reader_holds_no_query_up_and_nothing_is_stored_twice(workspace):
    record(workspace, "m")
    with open(workspace.spool / "reader.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        found, said = query(workspace)
    assert (found, "suspended" in said) == (["m"], True)


def test_hosts_that_share_a_home_have_a_spool_each_and_one_store(defaults):
    theirs = defaults.spool.with_name("spool-another-host")
    record(defaults, "theirs", GPUTRAIL_SPOOL=str(theirs))
    # From here, a process that runs there looks like one that has died.
    source = "gputrail.start(); gputrail.mark('in its rings'); os._exit(0)"
    defaults.python(source, GPUTRAIL_SPOOL=str(theirs), GPUTRAIL_RING_DIR="spool")
    defaults.cli("run", "--", sys.executable, defaults.script("gputrail.mark('ours')"))
    assert defaults.stored("select name from spans") == [("ours",)]
    assert query(defaults) == (["ours", "theirs"], "")

    (still,) = theirs.glob("*/rings")
    os.utime(still.parent, (0, 0))
    query(defaults)
    assert len(defaults.stored("from spans where name = 'in its rings'")) == 1


def test_what_the_first_release_left_in_its_spools_is_taken_in(defaults):
    for name, spool in [("old", defaults.spool.with_name("spool")), ("received", "received")]:
        record(defaults, name, GPUTRAIL_SPOOL=str(spool))
        for file in (defaults.folder / spool).glob("*/destination"):
            file.unlink()
    assert query(defaults) == (["old"], "")
    shutil.move(defaults.folder / "received", defaults.store / "_spool")
    assert query(defaults) == (["old", "received"], "")
