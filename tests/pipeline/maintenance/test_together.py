"""Maintenance beside queries, other workers and kills."""

import itertools
import os
import shutil
import signal
import sys
import threading

import pyarrow as pa
import pytest
from deltalake import DeltaTable

import gputrail
from gputrail.app.ingest import ingest
from gputrail.pipeline.maintenance.maintainer import THOROUGH, Maintainer
from gputrail.pipeline.maintenance.verify import verify
from gputrail.schemas.config.settings import load_settings
from gputrail.schemas.store import tables
from gputrail.schemas.store.rows import RowKind
from gputrail.sinks.storage.delta import DeltaStore
from gputrail.sinks.storage.staging import Staging
from tests.pipeline.maintenance import history as past
from tests.support.fleet import Recorder
from tests.support.workspace import GPUTRAIL, wait_until

ROW = pa.Table.from_pylist([{"reason": "x"}], tables.REJECTS)


def test_a_running_query_keeps_its_files_for_an_hour(history):
    history.run(Recorder(), commits=3)
    with gputrail.Store(history.folder) as reader:
        reader.freeze()
        history.maintain()
        history.wait(seconds=3500)
        assert history.maintain().deleted == 0
        assert len(reader.sql("from spans").fetchall()) == 12
    history.wait(seconds=200)
    assert history.maintain().deleted == 12
    assert history.on_disk() == {file.path for file in history.files()}


@pytest.mark.parametrize(("hours", "committed"), [(23, True), (25, False)])
def test_a_paused_workers_files_wait_a_day_and_then_it_reads_again(history, hours, committed):
    history.run(Recorder())
    stranger = history.files()[0].path.with_name("notes.parquet")
    stranger.write_text("not ours")
    pauses = iter([hours])

    def pause():
        """After the last look at its files, and before the commit."""
        for length in pauses:
            history.maintain()
            history.wait(seconds=length * 3600)
            history.maintain()
        return True

    with Staging(history.folder) as staging:
        staging.write(RowKind.REJECTS, ROW)
        assert history.store.commit(staging, {}, pause) == committed
    assert history.sql("select count(*) from rejected") == [(committed,)]
    assert history.on_disk() == {stranger, *(file.path for file in history.files())}


def before_the_next_commit(monkeypatch, interruption):
    commit = DeltaStore.commit

    def interrupted(*arguments):
        monkeypatch.setattr(DeltaStore, "commit", commit)
        interruption()
        return commit(*arguments)

    monkeypatch.setattr(DeltaStore, "commit", interrupted)


def test_of_two_that_rewrite_the_same_files_one_commits(history, monkeypatch):
    history.run(Recorder(), commits=2)
    before = history.answers()
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    before_the_next_commit(monkeypatch, history.maintain)
    assert history.maintain().merged == 0
    assert (history.answers(), len(history.files())) == (before, 4)


def test_nothing_expires_under_a_retention_that_has_just_been_raised(history, monkeypatch):
    history.run(Recorder())
    history.wait(days=31)
    before_the_next_commit(monkeypatch, lambda: history.keep(keep_spans="90d"))
    assert history.maintain().expired == 0


@pytest.mark.heavy
def test_a_kill_before_any_change_to_the_disk_leaves_every_answer_right(history, monkeypatch):
    """A round that deletes, sets aside, expires, coarsens and compacts. What is on disk is copied
    before each sync, commit, link, rename and delete, as a SIGKILL there would leave it."""
    recorder = Recorder()
    sent = history.run(recorder, commits=2)
    history.maintain()
    with Staging(history.folder) as staging:
        staging.write(RowKind.REJECTS, ROW)
        staging.offered = True
    history.maintain()
    history.wait(days=31)
    sent += history.run(recorder, commits=3)
    history.files("levels")[-1].path.write_bytes(b"damaged")
    lasting = history.answers("node_stats", "processes")
    copies = []

    def copying_first(real):
        def call(*arguments, **named):
            copies.append(history.folder.with_name(f"copy{len(copies)}"))
            shutil.copytree(history.folder, copies[-1])
            return real(*arguments, **named)

        return call

    with monkeypatch.context() as watched:
        for name in ("fsync", "link", "unlink", "replace", "rmdir"):
            watched.setattr(os, name, copying_first(getattr(os, name)))
        commit = copying_first(DeltaTable.create_write_transaction)
        watched.setattr(DeltaTable, "create_write_transaction", commit)
        done = history.maintain()
    assert all([done.deleted, done.set_aside, done.expired, done.merged])
    final = history.answers("spans", "node_windows", "losses", "expired")

    def state(copy):
        """Leaves out the drafts of maintenance's records, which nothing ever reads."""
        paths = set(copy.rglob("*.*")) - set(copy.glob("_maintenance/*.json.*"))
        return sorted((str(path.relative_to(copy)), path.stat().st_size) for path in paths)

    for _, (copy, *_) in itertools.groupby(copies, state):
        history.folder, history.store = copy, DeltaStore(copy)
        assert history.answers(*lasting) == lasting
        assert history.ingest(*sent).batches == 0
        history.maintain(), history.wait(days=1.1), history.maintain()
        assert (history.answers(*final), history.faults()) == (final, [])
        assert history.on_disk() == {file.path for file in history.files()}
        assert [kept.read_bytes() for kept in copy.glob("_damaged/*")] == [b"damaged"]
        history.wait(days=-1.1)


def test_a_running_ingest_compacts_by_itself_at_a_lower_priority(history):
    history.run(Recorder(), commits=16)
    stopping = threading.Event()
    settings = load_settings(commit_seconds=0.05)
    worker = threading.Thread(target=lambda: ingest(settings, once=False, stopping=stopping))
    worker.start()
    try:
        wait_until(lambda: len(history.files()) <= 4 * 8)
        [merging] = (thread for thread in threading.enumerate() if thread.name == "maintenance")
        ingests, merges = (os.getpriority(os.PRIO_PROCESS, t.native_id) for t in (worker, merging))
        assert ingests == os.nice(0)
        assert merges == min(ingests + 5, 19)
    finally:
        stopping.set(), worker.join()
    assert history.faults() == []


_MAINTAIN_FOR_EVER = """
import sys, time
from pathlib import Path
from gputrail.pipeline.maintenance.maintainer import THOROUGH, Maintainer
from gputrail.sinks.storage.delta import DeltaStore
while True:
    if Maintainer(DeltaStore(Path(sys.argv[1])), THOROUGH).run_round().merged:
        print(flush=True)
    time.sleep(0.05)
"""


@pytest.mark.heavy
def test_queries_stay_right_beside_two_workers_and_a_maintainer_that_are_killed(workspace):
    """Both workers are given every batch. Each answer must be that of some whole commit."""
    store, recorder = DeltaStore.open_or_create(workspace.store), Recorder()
    spools = [workspace.folder / name for name in ("first", "second")]
    commands = [[*GPUTRAIL, "ingest", "--commit-seconds", "0.05", "--spool", s] for s in spools]
    commands.append([sys.executable, "-c", _MAINTAIN_FOR_EVER, workspace.store])
    running = [workspace.start(command) for command in commands]
    agreed = """select (select count(*) from spans), (select sum(events_stored) from processes),
        (select sum(execution_count) * 4 // 3 from node_stats), (select count(*) from losses)"""
    with gputrail.Store(workspace.store) as reader:

        def stored():
            [(spans, listed, rolled, losses)] = reader.sql(agreed).fetchall()
            assert (listed or 0, rolled or 0, losses) == (spans, spans, 0)
            return spans

        for number in range(36):
            payload = recorder.batch(*past.work(past.BEGAN_NS + number * 10**9, number))
            for spool in spools:
                (draft := workspace.folder / "draft").mkdir()
                (draft / f"{number:012}.otlp").write_bytes(payload)
                spool.mkdir(exist_ok=True)
                draft.rename(spool / f"{number:032}")
            if number % 6 == 5:
                victim = number // 6 % 3
                if victim == 2:  # it has merged something, and is likely at it again
                    running[victim].stdout.readline()
                assert running[victim].poll() is None, running[victim].stderr.read()
                running[victim].send_signal(signal.SIGKILL)
                running[victim] = workspace.start(commands[victim])
            wait_until(lambda: stored() == 4 * (number + 1))  # noqa: B023
    Maintainer(store, THOROUGH).run_round()
    verdict = verify(store)
    assert (verdict.events, verdict.damaged, verdict.disagreements) == (144, [], [])
