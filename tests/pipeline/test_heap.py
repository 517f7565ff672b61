"""A running worker's memory does not grow with its merges."""

import re
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from gputrail.schemas.store import tables
from gputrail.schemas.store.rows import RowKind
from gputrail.sinks.storage.data_files import conform
from gputrail.sinks.storage.delta import DeltaStore
from gputrail.sinks.storage.staging import Staging
from tests.support.fleet import Recorder, event
from tests.support.workspace import wait_until

_MAY_STAY_MB = 20  # of over 150 that the merge takes

# What mimalloc keeps shows only after millions of spans, so the test asks which allocator it was.
_COMMAND_THAT_NAMES_ITS_ALLOCATOR = """
from gputrail.cli.main import main
try:
    main()
finally:
    import pyarrow
    print(pyarrow.default_memory_pool().backend_name)
"""

_FREE_IN_A_THREAD = """
import re, threading
from pathlib import Path
from gputrail.pipeline import heap

def memory_mb():
    return int(re.search(r"RssAnon:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) >> 10

def merge():
    for _ in range(2):
        b"x".ljust(24 << 20)
    heap.trim()
    print(memory_mb() - before_mb)

heap.use_malloc()
before_mb = memory_mb()
thread = threading.Thread(target=merge)
thread.start()
thread.join()
"""


def _memory_mb(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) >> 10


def _add_files(store, spans):
    """Commits at once as many files of this many spans as make a merge due."""
    numbers = np.arange(spans)
    columns = {"process": ["p"] * spans, "start_ns": numbers, "span_id": numbers}
    rows = conform(pa.table(columns), tables.SPANS)
    with Staging(store.folder) as staging:
        for _ in range(16):
            staging.write(RowKind.SPANS, rows)
            staging.finish()
        assert store.commit(staging, {}, lambda: True)


@pytest.mark.heavy
@pytest.mark.parametrize("command", [["ingest"], ["serve", "--port", "0"]], ids=lambda c: c[0])
def test_a_running_worker_gives_back_the_memory_of_a_merge(workspace, command):
    store, recorder = DeltaStore.open_or_create(workspace.store), Recorder()
    python = [sys.executable, "-c", _COMMAND_THAT_NAMES_ITS_ALLOCATOR]
    worker = workspace.start(
        [*python, *command, "--commit-seconds", "0.2"], XDG_DATA_HOME=str(workspace.folder)
    )

    def is_merged():
        store.refresh()
        return len(store.files(RowKind.SPANS)) < 16

    def merge_and_ingest(spans):
        _add_files(store, spans)
        wait_until(is_merged)
        workspace.send(recorder.batch(event("range", "step")))
        wait_until(lambda: not workspace.batches())

    merge_and_ingest(spans=10)
    before_mb = _memory_mb(worker)
    merge_and_ingest(spans=60_000)
    wait_until(lambda: _memory_mb(worker) < before_mb + _MAY_STAY_MB)

    worker.terminate()
    assert worker.communicate()[0].split() == ["system"]


def test_trimming_frees_the_top_of_another_threads_heap(workspace):
    done = workspace.run([sys.executable, "-c", _FREE_IN_A_THREAD])
    assert int(done.stdout) < 4
