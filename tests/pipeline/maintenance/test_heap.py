"""A running worker's memory does not grow with its merges."""

import json
import sys

import pytest

# The allocators' state belongs to a process, so this is one of its own.
_MERGE_AGAIN_AND_AGAIN = """
import json, re, threading
from pathlib import Path
from gputrail.app.maintain import maintaining
from gputrail.pipeline.maintenance.maintainer import Maintainer
from gputrail.schemas.config.settings import load_settings
from gputrail.sinks.storage.delta import DeltaStore
from gputrail.sinks.storage.staging import Staging
from gputrail.schemas.store import tables
from gputrail.sinks.storage.data_files import conform
import numpy as np, pyarrow as pa

def add_small_files(store):
    numbers = np.arange(20_000)
    columns = {"process": ["p"] * len(numbers), "start_ns": numbers, "span_id": numbers}
    rows = conform(pa.table(columns), tables.SPANS)
    for _ in range(16):
        with Staging(store.folder) as staging:
            staging.write(tables.RowKind.SPANS, rows)
            assert store.commit(staging, {}, lambda: True)

settings = load_settings(commit_seconds=0.01)
store, run_round = DeltaStore.open_or_create(settings.store), Maintainer.run_round
sizes_mb, merged, enough = [], [], threading.Event()

def measured_round(maintainer):
    if len(sizes_mb) == 6:
        return enough.set()
    add_small_files(store)
    status = Path("/proc/self/status").read_text()
    sizes_mb.append(int(re.search(r"RssAnon:\\s+(\\d+)", status)[1]) >> 10)
    merged.append(run_round(maintainer).merged)

Maintainer.run_round = measured_round
with maintaining(settings):
    assert enough.wait(200)
print(json.dumps([sizes_mb, merged]))
"""


@pytest.mark.heavy
def test_a_running_worker_gives_back_the_memory_of_each_merge(workspace):
    done = workspace.run([sys.executable, "-c", _MERGE_AGAIN_AND_AGAIN])
    (before_mb, *after_mb), merged = json.loads(done.stdout)
    print(f"{before_mb} MB before any merge, and then {after_mb}")
    assert min(merged) >= 16
    assert max(after_mb) < before_mb + 60  # without `release_unused` it is over 150 MB more
