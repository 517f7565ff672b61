"""The audit sees the kinds of harm that no switched-off safeguard causes."""

import signal

import pytest

from gputrail.schemas.store.rows import RowKind
from gputrail.sinks.storage.delta import DeltaStore
from gputrail.sinks.storage.staging import Staging
from tests import ROOT
from tests.harness.faults.audit import audit
from tests.harness.faults.processes import Producer
from tests.support.workspace import wait_until

pytestmark = pytest.mark.heavy


@pytest.fixture
def producer(workspace):
    """One that has ended, with its batches in the spool."""
    started = Producer(0, workspace.folder / "producer.log", {"PYTHONPATH": str(ROOT)})
    try:
        wait_until(lambda: len(workspace.batches()) > 3)
    finally:
        started.send(signal.SIGTERM)
    wait_until(lambda: started.status == 0)
    return started


def findings(workspace, producer):
    workspace.deliver()
    return {problem.partition(":")[0] for problem in audit(workspace.store, [producer]).problems}


def test_a_last_batch_that_vanishes_is_unaccounted(workspace, producer):
    workspace.batches()[-1].unlink()
    assert findings(workspace, producer) == {"unaccounted"}


def test_a_gap_is_accounted_for_but_no_fault_excuses_it(workspace, producer):
    workspace.batches()[1].unlink()
    assert findings(workspace, producer) == {"needless loss"}


def test_rollups_that_are_missing_are_seen(workspace, producer):
    assert findings(workspace, producer) == set()
    store = DeltaStore(workspace.store)
    rollups = [file for file in store.data_files() if file.kind == RowKind.ROLLUPS]
    assert store.commit(Staging(store.folder), {}, lambda: True, rollups)
    assert findings(workspace, producer) == {"rollups", "verify"}


def test_a_deleted_run_that_is_still_there_is_seen(workspace, producer):
    producer.is_deleted = True
    assert "deletion" in findings(workspace, producer)
