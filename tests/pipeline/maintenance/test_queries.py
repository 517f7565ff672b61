"""A query changes no answer, and a suspended command holds up no other in silence."""

import fcntl
import os
import signal
import sys

import pytest

import gputrail
from gputrail.app.maintain import maintain_briefly
from gputrail.pipeline.maintenance.maintainer import COMPACTING, STEADY
from gputrail.schemas.config.retention import NEW_STORE, Retention
from gputrail.schemas.config.settings import load_settings
from gputrail.sinks.storage.backends import folder
from gputrail.sinks.storage.delta_log import commit_name
from tests.pipeline.maintenance.history import VIEWS
from tests.support import otlp
from tests.support.fleet import Recorder
from tests.support.workspace import GPUTRAIL, wait_until


def query_after_an_empty_batch(history, recorder):
    history.workspace.send(recorder.batch())
    gputrail.open_store().close()
    assert history.workspace.batches() == []


@pytest.mark.heavy
def test_a_query_compacts_but_applies_no_limit_that_is_due(history, monkeypatch):
    monkeypatch.setattr("gputrail.schemas.config.retention._LEAST_BYTES", 1)
    history.keep(keep_spans="1h", keep_windows="1h", keep_rollups="2h")
    history.run(recorder := Recorder(), commits=3)
    views = [view for view in (*VIEWS, "expired") if view != "processes"]
    before = history.answers(*views)
    for _ in range(5):  # a round may end before it comes to the spans
        history.wait(seconds=3600)
        query_after_an_empty_batch(history, recorder)
    assert len(history.files("spans")) == 1
    history.keep(store_bytes="1000")
    query_after_an_empty_batch(history, recorder)
    assert history.answers(*views) == before
    assert history.maintain(STEADY).expired > 0


def test_a_query_sets_no_damaged_file_aside(history, caplog):
    history.run(Recorder(), commits=2)
    history.files("levels")[0].path.write_bytes(b"damaged")
    history.wait(days=1)
    for _ in range(5):  # a round may end before it comes to that file
        maintain_briefly(load_settings(), COMPACTING)
    assert "--set-aside" in caplog.text
    assert history.files("rejects") == []


@pytest.mark.heavy
def test_only_a_command_with_the_flags_saves_retention(history):
    workspace, hour = history.workspace, {"GPUTRAIL_KEEP_SPANS": "1h"}
    (trace := workspace.folder / "trace.otlp").write_bytes(otlp.message([otlp.span("a")]))
    workspace.send(history.batch(Recorder()))
    workspace.cli("top", **hour), workspace.cli("import", trace, **hour)
    history.store.refresh()
    assert history.store.retention() == Retention.of(NEW_STORE)
    workspace.cli("ingest", "--once", **hour)
    history.store.refresh()
    assert history.store.retention() == Retention.of(NEW_STORE | {"keep_spans": "1h"})


_SUSPENDED_WITH_THE_LOCK = """
import pathlib, signal, sys
from gputrail.sinks.storage.backends.folder import Folder
with Folder(pathlib.Path(sys.argv[1])).maintenance_lock() as is_ours:
    print(is_ours, flush=True)
    signal.raise_signal(signal.SIGSTOP)
"""


@pytest.mark.heavy
def test_maintain_says_that_it_waits_and_takes_a_suspended_ones_lock(history):
    history.run(Recorder(), commits=2)
    start = history.workspace.start
    holder = start([sys.executable, "-c", _SUSPENDED_WITH_THE_LOCK, history.folder])
    assert holder.stdout.readline() == "True\n"
    os.waitpid(holder.pid, os.WUNTRACED)
    lock = history.folder / "_maintenance/lock"
    os.utime(lock, (ahead := lock.stat().st_mtime + 25, ahead))  # for a slow machine
    interrupted, patient = start([*GPUTRAIL, "maintain"]), start([*GPUTRAIL, "maintain"])
    for waiting in (interrupted, patient):
        assert "waiting for another gputrail" in waiting.stderr.readline()
    interrupted.send_signal(signal.SIGINT)
    assert "compacted" not in interrupted.communicate(timeout=60)[0]
    os.utime(lock, (0, 0))
    assert "compacted" in patient.communicate(timeout=60)[0]


def test_a_process_that_is_at_work_keeps_its_lock(history, monkeypatch):
    monkeypatch.setattr(folder, "LEASE_SECONDS", 0.2)
    backend, lock = history.store.backend, history.folder / "_maintenance/lock"
    with backend.maintenance_lock():
        monkeypatch.setattr(folder, "LEASE_SECONDS", 600)
        os.utime(lock, (0, 0))
        wait_until(lambda: lock.stat().st_mtime > 0)
        for _ in range(2):
            with backend.maintenance_lock() as is_ours:
                assert not is_ours


@pytest.mark.heavy
def test_a_command_says_that_it_waits_for_the_repair_of_the_log(history):
    history.run(Recorder(), commits=2)
    history.store.refresh()
    (history.folder / commit_name(history.store.version)).write_text("{")
    held = os.open(history.folder / "_delta_log", os.O_RDONLY)
    try:
        fcntl.flock(held, fcntl.LOCK_EX)
        query = history.workspace.start_cli("sql", "select count(*) from spans")
        assert "If it is suspended" in query.stderr.readline()
    finally:
        os.close(held)
    assert query.communicate(timeout=60)[0].split()[-1] == "4"
