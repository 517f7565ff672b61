import gzip
import random
import time
from pathlib import Path

import pytest
from deltalake import DeltaTable

from gputrail.schemas.config.settings import load_settings
from gputrail.schemas.models.health import PipelineHealth
from gputrail.schemas.store.rows import RowKind
from gputrail.sinks.storage.delta import DeltaStore
from gputrail.sinks.web.prometheus import nodes
from gputrail.sinks.web.prometheus.route import Scraper
from tests.support import otlp
from tests.support.fleet import Recorder, Scrape, allocator_reading, device_reading, event
from tests.support.server import Server
from tests.support.traces import REAL, import_traces
from tests.support.workspace import wait_until

COUNT = "node_duration_seconds_count"
BUSY = "gpu_busy_seconds_total"


class Watched:
    """A store, and a server's scrapes of it."""

    def __init__(self, workspace):
        self.workspace, self.scrapes = workspace, []
        DeltaStore.open_or_create(workspace.store)
        self.restart()

    def restart(self, **settings):
        health = PipelineHealth("the disk is full", 2, 300, 4.5, 60, 7)
        self._scraper = Scraper(load_settings(**settings), lambda: health)

    def store(self, *batches):
        self.workspace.send(*batches)
        self.workspace.deliver()

    def scrape_once(self, later=0):
        self.scrapes.append(Scrape(self._scraper.scrape(time.time() + later).decode()))
        return self.scrapes[-1]

    def scrape(self, *batches, later=0):
        """Scrapes twice, as a new series is 0 the first time."""
        if batches:
            self.store(*batches)
        self.scrape_once(later)
        return self.scrape_once(later)

    def increase(self, metric):
        """As Prometheus has it: a series' first value counts for nothing, and a fall is a reset."""
        total, last = 0, {}
        for scrape in self.scrapes:
            for series, value in scrape.counters.items():
                if series[0] == f"gputrail_{metric}":
                    before, last[series] = last.get(series, value), value
                    total += value - before if value >= before else value
        return total


@pytest.fixture
def watched(workspace):
    return Watched(workspace)


def kernel(start_ns, duration_ns, device=0, kind="kernel"):
    return event(kind, "k", duration_ns, 10**18 + start_ns, device=device)


def test_an_empty_store_has_the_pipelines_figures_and_each_loss_at_zero(watched):
    scrape = watched.scrape()
    names = "pipeline_failing", "spool_batches", "spool_bytes", "spool_oldest_seconds"
    names += "received_spans_total", "refused_spans_total", "store_readable"
    assert [scrape.one(name) for name in names] == [1, 2, 300, 4.5, 60, 7, 1]
    assert scrape.one("lost_events_total", stage="recorder", reason="ring_full") == 0
    assert scrape.one(COUNT) is scrape.one("ingest_lag_seconds") is None


def test_a_nodes_buckets_and_totals_are_exact(watched):
    durations = [0, 512, 513, 1024, 1025, 10**6, 2**36, 2**36 + 1]
    spans = [event("range", "step", ns, self_ns=ns // 2, bytes=10) for ns in durations]
    spans[0].status.code = 2
    recorder = Recorder()
    watched.scrape(recorder.batch(*spans[:3], event("marker", "no node")))
    scrape = watched.scrape(recorder.batch(*spans[3:], event("range", "step", unfinished=True)))

    assert scrape.by(COUNT, "service", "version", "kind", "name") == {
        ("trainer", "v1", "range", "step"): 8
    }
    buckets = scrape.by("node_duration_seconds_bucket", "le")
    assert len(buckets) == 29
    assert buckets == {le: sum(ns / 1e9 <= float(le) for ns in durations) for le in buckets}
    assert scrape.one("node_duration_seconds_sum") == sum(durations) / 1e9
    assert scrape.one("node_self_seconds_total") == sum(ns // 2 for ns in durations) / 1e9
    assert scrape.one("node_errors_total") == 1
    assert scrape.one("node_allocated_bytes_total") == 80
    assert scrape.one("stored_events_total") == 10


def test_the_time_in_whole_graphs_is_busy_and_has_a_counter_of_its_own(watched):
    watched.scrape()
    graph = event("kernel", "(CUDA graph)", 5000, 10**18, device=0)
    scrape = watched.scrape(Recorder().batch(graph, kernel(6000, 1000), kernel(0, 1000, device=1)))
    assert scrape.by(BUSY, "device") == {"0": 6e-6, "1": 1e-6}
    assert scrape.by("gpu_graph_seconds_total", "device") == {"0": 5e-6, "1": 0}


def test_names_stay_text(watched):
    names = ['a"} 1\nfake_metric{x="', "back\\slash\\n", "<b>é✓</b>", ""]
    long = ["k" * 5000 + "a", "k" * 5000 + "b"]
    spans = [otlp.span(name) for name in names + long]
    found = watched.scrape(otlp.message(spans, {"service.name": 'x"\n'})).by(COUNT, "name")
    assert set(names) < set(found)
    assert [len(name) for name in set(found) - set(names)] == [160, 160]


def test_the_largest_nodes_get_the_series_and_the_rest_overflow_by_kind(watched):
    watched.restart(http_metric_names=2)
    recorder = Recorder()
    first = [event("range", name, ns) for name, ns in [("small", 10), ("a", 300), ("b", 200)]]
    watched.scrape(recorder.batch(*first, event("range", "(other)", 1)))
    scrape = watched.scrape(recorder.batch(event("kernel", "late", 999), event("range", "b", 1)))
    assert scrape.by(COUNT, "kind", "name") == {
        ("range", "a"): 1,
        ("range", "b"): 2,
        ("range", "(other)"): 2,
        ("kernel", "(other)"): 1,
    }
    assert watched.increase(COUNT) == 6


@pytest.mark.parametrize(("come_late", "named"), [(False, 3), (True, 2)])
def test_a_large_models_ranges_leave_series_for_its_kernels(watched, come_late, named):
    watched.restart(http_metric_names=20)
    recorder = Recorder()
    ranges = [event("range", f"layer{number}", 10**6) for number in range(50)]
    kernels = [event("kernel", f"k{number}", 900 - number) for number in range(3)]
    if come_late:
        watched.scrape(recorder.batch(*ranges))
    scrape = watched.scrape(recorder.batch(*ranges, *kernels))
    nodes = {node for node in scrape.by(COUNT, "kind", "name") if node[1] != "(other)"}
    assert {name for kind, name in nodes if kind == "kernel"} == {f"k{n}" for n in range(named)}
    assert len(nodes) == (22 if come_late else 20)


def test_a_start_ups_nodes_give_their_series_up_and_nothing_counts_twice(watched):
    watched.restart(http_metric_names=1)
    recorder = Recorder()

    def counts(name, later):
        return watched.scrape(recorder.batch(event("range", name)), later=later).by(COUNT, "name")

    assert counts("load", 0) == {"load": 1}
    assert counts("step", 500) == {"load": 1, "(other)": 1}
    assert counts("step", 700) == {"(other)": 2}
    assert counts("step", 720) == {"step": 1, "(other)": 2}
    assert watched.scrape(later=1400).one(COUNT) is None
    assert counts("load", 1400) == {"load": 1}
    assert watched.increase(COUNT) == 5


def test_series_are_bounded_as_versions_and_processes_come_and_go(watched):
    def jobs(numbers):
        recorders = [Recorder(version=f"v{number}") for number in numbers]
        return [recorder.batch(kernel(0, 10), state="stopped") for recorder in recorders]

    first = watched.scrape(*jobs(range(40)))
    assert len(first.by(COUNT, "version")) == nodes.MAX_VERSIONS + 1
    assert first.one(COUNT, service="(other)") == 40 - nodes.MAX_VERSIONS
    assert watched.scrape(later=700).by(BUSY, "slot") == {"0": 400e-9}
    second = watched.scrape(*jobs(range(40, 45)), later=700)
    assert second.by(COUNT, "version") == {f"v{number}": 1 for number in range(40, 45)}
    assert watched.increase(COUNT) == 45
    last = watched.scrape(later=9000)
    assert last.one(COUNT) is last.one(BUSY) is None


def test_without_step_records_busy_time_is_the_union_of_what_a_scrape_finds(watched):
    chance = random.Random(5)
    recorders = [Recorder(rank=rank) for rank in range(2)]
    kinds = ["kernel", "memcpy", "memset", "gpu_range"]

    def work():
        start_ns, duration_ns = chance.randrange(10**6), chance.choice([0, 100, 3000, 20_000])
        return kernel(start_ns, duration_ns, chance.randrange(2), chance.choice(kinds))

    batches = [r.batch(*(work() for _ in range(60))) for r in recorders for _ in range(4)]
    chance.shuffle(batches)
    scrape = watched.scrape(*batches)
    rows = watched.workspace.stored("select rank::text, device::text, busy_ns from gpu_timeline")
    assert scrape.by(BUSY, "rank", "device") == {row[:2]: row[2] / 1e9 for row in rows}
    assert len(rows) == 4


def test_live_processes_with_the_same_labels_get_their_own_slots(watched):
    one, two, three = Recorder(), Recorder(), Recorder()
    watched.scrape(one.batch(kernel(0, 100)))
    scrape = watched.scrape(two.batch(kernel(0, 30)))
    assert scrape.by(BUSY, "slot") == {"0": 100e-9, "1": 30e-9}
    assert scrape.by("processes", "service") == {"trainer": 2}
    scrape = watched.scrape(one.batch(state="stopped"), three.batch(kernel(0, 5)))
    assert scrape.by(BUSY, "slot") == {"0": 105e-9, "1": 30e-9}


def test_processes_whose_batches_come_late_are_alive(watched):
    then = time.time_ns() - 120 * 10**9
    work = event("kernel", "k", 10**10, then - 10**10, device=0)
    readings = allocator_reading(then, allocated_bytes=5), device_reading(start_ns=then, power_mw=1)
    scrape = watched.scrape(*(Recorder().batch(work, *readings, at_ns=then) for _ in range(2)))
    assert scrape.by(BUSY, "slot") == {"0": 10, "1": 10}
    assert scrape.by("memory_in_use_bytes", "slot") == {"0": 5, "1": 5}
    assert (scrape.one("processes"), scrape.one("device_power_watts")) == (2, 0.001)
    assert watched.scrape(later=90).one("processes") is None


def test_readings_are_the_newest_and_go_with_their_process(watched):
    one, two = Recorder(rank=0), Recorder(rank=1)
    scrape = watched.scrape(
        one.batch(
            device_reading(power_mw=100_000, gpu_percent=10),
            event("alloc", "a", 0, bytes=700, in_use_bytes=700, device=0),
            event("free", "a", 0, bytes=200, in_use_bytes=500, device=0),
            allocator_reading(allocated_bytes=64, reserved_bytes=128),
        ),
        two.batch(
            device_reading(
                device=3, power_mw=652_500, gpu_percent=97, throttle_reasons="hw_thermal"
            ),
            device_reading("GPU-b", power_mw=1000),
        ),
    )
    assert scrape.by("device_power_watts", "uuid") == {"GPU-a": 652.5, "GPU-b": 1}
    assert scrape.by("device_utilization_ratio", "uuid") == {"GPU-a": 0.97}
    assert scrape.by("device_throttled", "uuid", "reason") == {("GPU-a", "hw_thermal"): 1}
    assert scrape.by("memory_in_use_bytes", "allocator") == {"registered": 500, "torch": 64}
    assert scrape.by("memory_reserved_bytes", "allocator", "rank") == {("torch", "0"): 128}

    scrape = watched.scrape(two.batch(state="recovered"))
    assert scrape.by("device_power_watts", "uuid") == {"GPU-a": 100}
    silent = watched.scrape(later=90)
    assert not [s for s in silent.samples if s.name.startswith(("gputrail_dev", "gputrail_mem"))]
    assert silent.one("processes") is None

    # It lives on, and reads nothing more.
    scrape = watched.scrape(one.batch(at_ns=time.time_ns() + 100 * 10**9), later=100)
    assert scrape.by("memory_in_use_bytes", "allocator") == {"registered": 500}
    assert scrape.one("device_power_watts") is None


def test_losses_agree_with_the_view_and_a_late_batch_lowers_no_counter(watched):
    recorder = Recorder()
    first = recorder.batch(event("range", "a"), ring_full=5)
    late = recorder.batch(event("range", "a"), event("range", "a"), ring_full=7)
    last = recorder.batch(event("range", "a"), state="stopped", ring_full=9, gpu_paused=0)
    watched.scrape(first)
    before = watched.scrape(last, b"not OTLP", Recorder().batch(state="lost", ring_full=1))
    lost = dict(watched.workspace.stored("select reason, sum(events) from losses group by 1"))
    assert before.one("lost_events_total") == lost["ring_full"] == 10
    assert before.one("missing_events") == lost["gap"] == 2
    assert before.one("missing_batches") == 1
    incidents = {k: n for k, n in before.by("loss_incidents_total", "reason").items() if n}
    assert incidents == {"ring_full": 2, "gpu_paused": 1, "undecodable": 1, "rings_lost": 1}

    after = watched.scrape(late, last)
    assert (after.one("missing_events"), after.one("missing_batches")) == (0, 0)
    assert (after.one("lost_events_total"), after.one(COUNT)) == (10, 4)
    assert all(after.counters[key] >= value for key, value in before.counters.items())


def test_lag_is_that_of_running_processes(watched):
    behind = Recorder().batch(at_ns=time.time_ns() - 1000 * 10**9)
    imported = Recorder().batch(state="imported", at_ns=10**18)
    assert 1000 <= watched.scrape(behind, imported).one("ingest_lag_seconds") < 1300
    assert watched.scrape(later=90).one("ingest_lag_seconds") is None


def step(recorder, number):
    work = event("range", "step", 5000), kernel(number * 1000, 600), kernel(number * 1000, 700)
    return recorder.batch(*work, ring_full=number + 1)


def totals(scrape):
    busy_ns = round(scrape.one(BUSY) * 1e9)
    return scrape.one(COUNT, name="step"), busy_ns, scrape.one("lost_events_total")


def vacuum(table):
    assert table.vacuum(0, dry_run=False, enforce_retention_duration=False, full=True)


def expire_log(folder):
    DeltaTable(folder).create_checkpoint()
    for file in sorted(folder.glob("_delta_log/*.json"))[:-1]:
        file.unlink()


def test_counters_stand_through_compaction_and_retention(watched):
    recorder, folder = Recorder(), watched.workspace.store
    for number in range(3):
        before = watched.scrape(step(recorder, number))
    assert totals(before) == (3, 2100, 3)

    assert DeltaTable(folder).optimize.compact()["numFilesRemoved"] == 9
    assert watched.scrape().counters == before.counters
    # This rewrites the file, with what is left of it marked as a change of data.
    assert DeltaTable(folder).delete("row_kind = 'rollups' and name = 'k'")["num_added_files"] == 1
    assert watched.scrape().counters == before.counters

    watched.store(step(recorder, 3))
    DeltaTable(folder).optimize.compact()  # before any scrape has seen it
    before = watched.scrape()
    assert totals(before) == (4, 2800, 4)

    DeltaTable(folder).delete()
    vacuum(DeltaTable(folder))
    assert watched.workspace.stored("from node_stats") == []
    assert watched.scrape().counters == before.counters
    assert totals(watched.scrape(step(recorder, 4))) == (5, 3500, 5)


def increases(watched):
    busy_ns = round(watched.increase(BUSY) * 1e9)
    return watched.increase(COUNT), busy_ns, watched.increase("lost_events_total")


def test_a_restart_shows_no_burst_and_hides_no_loss(watched):
    recorder = Recorder()
    watched.scrape(step(recorder, 0))
    assert increases(watched) == (3, 700, 1)
    watched.restart()
    watched.scrape()
    assert increases(watched) == (3, 700, 1)  # though the store has it all
    for number in 1, 2:  # the second time, each counter comes back to the value that it had
        watched.restart()
        watched.scrape(step(recorder, number))
    assert increases(watched) == (9, 2100, 3)
    assert watched.increase("loss_incidents_total") == 1


def test_gauges_outlast_a_restart(watched):
    recorder = Recorder()
    recorder.batch(event("range", "never sent"))
    watched.store(recorder.batch(event("alloc", "a", 0, bytes=7, in_use_bytes=7, device=0)))
    watched.restart()
    scrape = watched.scrape_once()
    gauges = "processes", "missing_events", "memory_in_use_bytes"
    assert [scrape.one(name) for name in gauges] == [1, 1, 7]


def test_a_late_first_scrape_counts_from_itself_and_reads_no_span_or_rollup(watched, caplog):
    recorder = Recorder()
    watched.store(step(recorder, 0))
    for file in watched.workspace.store.glob("row_kind=[sr]*/*/*.parquet"):
        file.unlink()
    watched.scrape(later=100)
    assert totals(watched.scrape(step(recorder, 1), later=100)) == (1, 700, 1)
    assert caplog.text == ""


@pytest.mark.parametrize("gone", ["log", "files"])
def test_commits_that_can_no_longer_be_read_are_skipped_but_for_their_losses(watched, gone):
    recorder, folder = Recorder(), watched.workspace.store
    watched.scrape(step(recorder, 0))
    watched.store(step(recorder, 1))
    watched.store(step(recorder, 2), Recorder().batch(ring_full=10))
    table = DeltaTable(folder)
    table.optimize.compact()
    if gone == "files":
        vacuum(table)
    else:
        expire_log(folder)
    assert totals(watched.scrape()) == (1, 700, 13)
    scrape = watched.scrape(step(recorder, 3))
    assert (totals(scrape), scrape.one("missing_batches")) == ((2, 1400, 14), 0)


def test_losses_in_skipped_commits_count_in_a_store_that_began_empty(watched):
    watched.scrape()
    watched.store(Recorder().batch(event("range", "step"), ring_full=10))
    watched.store(Recorder().batch())
    DeltaTable(watched.workspace.store).optimize.compact()
    expire_log(watched.workspace.store)
    assert watched.scrape().one("lost_events_total", reason="ring_full") == 10


def test_a_scrape_writes_nothing_and_ignores_the_counters_that_a_release_saved(watched):
    folder = watched.workspace.store
    (folder / "_metrics.json").write_text('{"format": 2, "version": 99, "nodes": {"releases": {}}}')
    watched.restart()
    watched.store(step(Recorder(), 0))

    def files():
        paths = [folder, *folder.rglob("*")]
        return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in paths}

    before = files()
    assert totals(watched.scrape()) == (1, 700, 1)
    assert files() == before


def test_an_unreadable_store_gives_no_figures_and_then_counts_nothing_twice(watched, caplog):
    recorder = Recorder()
    watched.scrape(step(recorder, 0))
    watched.store(step(recorder, 1))
    file = Path(DeltaStore(watched.workspace.store).files(RowKind.BATCHES)[-1])
    content = file.read_bytes()
    file.write_bytes(content[:100])
    scrape = watched.scrape()
    assert (scrape.one("store_readable"), scrape.one(COUNT)) == (0, None)
    assert file.name in caplog.text
    file.write_bytes(content)
    assert watched.scrape(step(recorder, 2)).one("store_readable") == 1
    watched.scrape(step(recorder, 3))
    assert increases(watched) == (6, 1400, 4)


@pytest.mark.real_traces
def test_a_real_trace_has_the_views_totals(watched):
    assert import_traces(REAL / "kineto/a100-ddp-nccl.json.gz")[0] == 0
    scrape = watched.scrape()
    [(busy_ns, count)] = watched.workspace.stored(
        "select sum(busy_ns), (select sum(execution_count) from node_stats) from gpu_timeline"
    )
    assert (round(scrape.one(BUSY) * 1e9), scrape.one(COUNT)) == (busy_ns, count)


def test_the_server_counts_what_it_ingests(workspace):
    server = Server(workspace, "--metric-names", 1)
    workspace.send(Recorder().batch(event("range", "a", 9), event("range", "b", 1)))
    wanted = {"a": 1, "(other)": 1}
    wait_until(lambda: Scrape(server.get("/metrics").text).by(COUNT, "name") == wanted)
    reply = server.get("/metrics", {"Accept-Encoding": "gzip"})
    assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    assert Scrape(gzip.decompress(reply.body).decode()).one(COUNT) == 2
    server.stop()
