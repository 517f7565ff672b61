"""A store that has been filled over time, under a clock that the test moves."""

import random
import threading
import time

import gputrail
from gputrail.pipeline.maintenance.maintainer import THOROUGH, Maintainer
from gputrail.pipeline.maintenance.verify import verify
from gputrail.pipeline.source import Message
from gputrail.pipeline.worker import Worker
from gputrail.schemas.config.retention import DAY_NS
from gputrail.sinks.storage.delta import DeltaStore
from tests.support.fleet import event

SECOND_NS = 10**9
BEGAN_NS = 20_000 * DAY_NS + 7 * 3600 * SECOND_NS

VIEWS = (
    *("spans", "folded", "node_stats", "node_windows", "processes", "losses", "rejected"),
    *("captures", "allocations", "path_tree"),
)


class Given:
    """A source of these messages, in one round."""

    def __init__(self, payloads):
        self._payloads = payloads

    def read(self, seconds):
        return (Message("given", payload) for payload in self._payloads)

    def advances(self):
        return {}

    def acknowledge(self):
        self._payloads = None

    def rewind(self):
        pass

    def caught_up(self):
        return self._payloads is None


def ingest(store, *payloads):
    worker = Worker(store, Given(payloads), 5)
    worker.catch_up(threading.Event())
    return worker.ingested


def work(at_ns, step, chance=random.Random(1)):  # noqa: B008
    """One step's events."""
    return [
        event("range", "step", chance.randrange(10**6, 10**7), at_ns, step=step, bytes=64),
        event("kernel", "gemm", chance.randrange(1, 10**5), at_ns + 9, step=step, device=0),
        event("range", "load", chance.randrange(10**3), at_ns + 5),
        event("alloc", "a", 0, at_ns + 7, bytes=8, address=step, in_use_bytes=step % 7, device=0),
    ]


class History:
    def __init__(self, workspace, monkeypatch):
        self.workspace, self.folder = workspace, workspace.store
        self.now_ns, self._step = BEGAN_NS, 0
        monkeypatch.setattr(time, "time_ns", self._tick)
        self.store = DeltaStore.open_or_create(self.folder)

    def _tick(self):
        self.now_ns += 1000
        return self.now_ns

    def wait(self, days=0, seconds=0):
        self.now_ns += int(days * DAY_NS + seconds * SECOND_NS)

    def batch(self, recorder, **more):
        self._step += 1
        return recorder.batch(*work(self.now_ns, self._step), **more)

    def run(self, *recorders, commits=1, every_seconds=5):
        """Returns the batches."""
        sent = []
        for _ in range(commits):
            self.wait(seconds=every_seconds)
            sent += (batches := [self.batch(recorder) for recorder in recorders])
            self.ingest(*batches)
        return sent

    def ingest(self, *payloads):
        """By a worker that has just started."""
        return ingest(self.store, *payloads)

    def keep(self, **retention):
        self.store.refresh()
        self.store.save_retention(retention)

    def maintain(self, effort=THOROUGH):
        return Maintainer(DeltaStore(self.folder), effort).run_round()

    def files(self, kind=None):
        self.store.refresh()
        return [file for file in self.store.data_files() if kind in (None, file.kind)]

    def on_disk(self):
        return {self.folder / name for name in self.store.backend.data_names()}

    def answers(self, *views):
        with gputrail.Store(self.folder) as store:
            return {
                view: sorted(map(repr, store.sql(f"from {view}").fetchall()))
                for view in views or VIEWS
            }

    def sql(self, query):
        return self.workspace.stored(query)

    def faults(self):
        verdict = verify(self.store)
        return verdict.damaged + verdict.disagreements
