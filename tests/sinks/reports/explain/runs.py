"""Made-up runs with known answers, as step records and as PyTorch's traces. Times are in ms."""

import gputrail
from gputrail.schemas.models.reports import Selection
from gputrail.sinks.reports.explain.answer import explain
from gputrail.sinks.reports.explain.judged import PARTS
from tests.support import fleet, traces
from tests.support.ranks import MS, START_NS, records_span, step_row

HEALTHY = {"data": 0.2, "forward": 10, "backward": 16, "optimizer": 3, "other": 0.8}


def explained(workspace, **selection):
    """Each finding's query is run too, and must give rows."""
    workspace.deliver()
    with gputrail.Store(workspace.store) as store:
        answer = explain(store, Selection(**selection))
        for finding in answer.findings:
            assert store.sql(finding.sql).fetchall(), finding.sql
    return answer


def causes(answer):
    return [finding.cause for finding in answer.findings]


def send_steps(workspace, changes, count=200, rank=None, events=(), after_ms=0, hung_ms=0, each=1):
    """`changes(step)` gives what differs from a healthy step, with the GPU's figures in `gpu`.

    Each row stands for `each` steps, and is a window if that is 0.
    """
    recorder, at, rows = fleet.Recorder(rank=rank), START_NS + after_ms * MS, b""
    recorder.resource["gputrail.run"] = "job"
    for step in range(count):
        figures = dict.fromkeys(PARTS, 0) | HEALTHY | changes(step)
        duration_ns = sum(round(figures[part] * MS) for part in PARTS)
        gpu = {f"{name}_ns": ms * MS for name, ms in figures.pop("gpu", {}).items()}
        resident = figures.pop("megabytes", 500) * 2**20
        times = {f"{name}_ns": ms * MS for name, ms in figures.items() if name != "lost"}
        times |= {"duration_ns": duration_ns, "rss_bytes": resident}
        if each:
            times |= {"step": step * each, "last_step": step * each + each - 1}
        rows += step_row(start_ns=at, step_count=each, **times)
        at += figures.get("lost", 0) * MS
        if gpu:
            rows += step_row(start_ns=at, step=step, device=0, first_ns=at, last_ns=at + 1, **gpu)
        at += duration_ns
    records = records_span(rows)
    spans = [fleet.event("marker", "step", 0, START_NS), *events]
    batch = recorder.batch(
        *spans, records, state="running" if hung_ms else "stopped", at_ns=at + hung_ms * MS
    )
    workspace.send(batch)


class Trace:
    """A host that launches work, and a GPU that runs it in order. Times are in microseconds."""

    def __init__(self):
        self.events, self.host, self.gpu = [], 1000, 0

    def call(self, name, duration):
        correlation = len(self.events) + 1
        self.events.append(
            traces.event("cuda_runtime", name, self.host, duration, correlation=correlation)
        )
        self.host += duration
        return correlation

    def launch(self, duration, name="gemm", after=20, category="kernel", call="cudaLaunchKernel"):
        self.host += after
        where = {"device": 0, "stream": 7, "correlation": self.call(call, 2)}
        start = max(self.host, self.gpu)
        self.events.append(traces.event(category, name, start, duration, 7, 0, **where))
        self.gpu = start + duration

    def synchronise(self):
        self.call("cudaStreamSynchronize", max(self.gpu - self.host, 1))

    def wait(self, duration):
        self.host += duration

    def range(self, name, body, *arguments):
        start = self.host
        body(*arguments)
        self.events.append(traces.event("user_annotation", name, start, self.host - start))

    def store(self, workspace, step, count=8, rank=0):
        for number in range(1, count + 1):
            self.range(f"ProfilerStep#{number}", step, number)
        trace = {"traceEvents": self.events, "distributedInfo": {"rank": rank}}
        path = traces.write(workspace.folder / f"trace{rank}.json", trace)
        assert traces.import_traces(path)[0] == 0
