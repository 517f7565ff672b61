import gzip
import json
import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
from deltalake import DeltaTable

from gputrail.schemas.config.settings import load_settings
from gputrail.schemas.models.health import PipelineHealth
from gputrail.schemas.store.tables import RowKind
from gputrail.sinks.storage.delta import DeltaStore
from gputrail.sinks.web.prometheus import nodes, tally
from gputrail.sinks.web.prometheus.coverage import Coverage
from gputrail.sinks.web.prometheus.route import Scraper
from tests.support import otlp
from tests.support.fleet import Recorder, Scrape, allocator_reading, device_reading, event
from tests.support.server import Server
from tests.support.traces import REAL, import_traces, needs_real_traces
from tests.support.workspace import wait_until

COUNT = "node_duration_seconds_count"
BUSY = "gpu_busy_seconds_total"


class Watched:
    """A store, and the scrapes of one run of a server."""

    def __init__(self, workspace):
        self.workspace = workspace
        DeltaStore.open_or_create(workspace.store)
        self.restart()

    def restart(self, **settings):
        health = PipelineHealth("the disk is full", 2, 300, 4.5, 60, 7)
        self._scraper = Scraper(load_settings(**settings), lambda: health)

    def store(self, *batches):
        self.workspace.send(*batches)
        self.workspace.deliver()

    def scrape(self, *batches, later=0):
        if batches:
            self.store(*batches)
        return Scrape(self._scraper.scrape(time.time() + later).decode())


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


def test_names_stay_text(watched):
    names = ['a"} 1\nfake_metric{x="', "back\\slash\\n", "<b>é✓</b>", ""]
    long = ["k" * 5000 + "a", "k" * 5000 + "b"]
    spans = [otlp.span(name) for name in names + long]
    found = watched.scrape(otlp.message(spans, {"service.name": 'x"\n'})).by(COUNT, "name")
    assert set(names) < set(found)
    assert [len(name) for name in set(found) - set(names)] == [160, 160]


def test_the_largest_names_get_series_and_keep_them_against_their_like(watched):
    watched.restart(http_metric_names=2)
    recorder = Recorder()
    first = [event("range", name, ns) for name, ns in [("small", 10), ("a", 300), ("b", 200)]]
    watched.scrape(recorder.batch(*first, event("range", "(other)", 1)))
    watched.restart(http_metric_names=2)
    scrape = watched.scrape(recorder.batch(event("range", "like", 350), event("range", "b", 1)))
    assert scrape.by(COUNT, "name") == {"a": 1, "b": 2, "(other)": 3}
    watched.restart(http_metric_names=1)
    assert watched.scrape().by(COUNT, "name") == {"a": 1, "(other)": 3}


def test_small_nodes_of_a_start_up_leave_room_for_the_work_after_it(watched):
    watched.restart(http_metric_names=8)
    recorder = Recorder()
    small = [event("kernel", f"init{number}", 10) for number in range(20)]
    watched.scrape(recorder.batch(*small, event("kernel", "load", 10**6)))
    scrape = watched.scrape(recorder.batch(event("kernel", "gemm", 10**6)))
    assert scrape.one(COUNT, name="gemm") == 1
    assert scrape.one(COUNT) == 21  # one series has made way, and ended


def test_heavy_nodes_take_the_places_that_a_long_start_up_has_filled(watched):
    watched.restart(http_metric_names=8)
    recorder = Recorder()
    for part in "ab":
        before = watched.scrape(
            recorder.batch(*(event("kernel", f"{part}{n}", 2000) for n in range(4)))
        )
    after = watched.scrape(recorder.batch(event("kernel", "gemm", 10**8), event("range", "step")))
    assert after.one(COUNT, name="gemm") == 1
    after = watched.scrape(recorder.batch(event("range", "step", 10**9)))
    assert after.one("node_duration_seconds_sum", name="step") >= 1
    assert len(after.by(COUNT, "name").keys() - {"(other)"}) == 8
    assert all(after.counters.get(key, value) >= value for key, value in before.counters.items())


def test_steady_work_outlasts_a_larger_start_up_and_a_series_that_returns_goes_on(watched):
    watched.restart(http_metric_names=1)
    recorder = Recorder()
    watched.scrape(recorder.batch(*[event("range", "load", 500) for _ in range(2)]))
    scrape = watched.scrape(recorder.batch(event("range", "step", 400)), later=600)
    assert scrape.by(COUNT, "name") == {"load": 2, "(other)": 1}
    scrape = watched.scrape(recorder.batch(event("range", "step", 400)), later=1200)
    assert scrape.by(COUNT, "name") == {"step": 1, "(other)": 1}
    watched.restart(http_metric_names=1)
    scrape = watched.scrape(recorder.batch(event("range", "load", 10**6)), later=1200)
    assert scrape.by(COUNT, "name") == {"load": 3, "(other)": 1}


def test_series_are_bounded_as_versions_and_processes_come_and_go(watched):
    def jobs(numbers):
        recorders = [Recorder(version=f"v{number}") for number in numbers]
        return [recorder.batch(kernel(0, 10), state="stopped") for recorder in recorders]

    first = watched.scrape(*jobs(range(40)))
    assert len(first.by(COUNT, "version")) == nodes.MAX_RELEASES + 1
    assert first.one(COUNT) == 40
    second = watched.scrape(*jobs(range(40, 45)), later=700)
    assert len(second.samples) == len(first.samples)
    assert second.one(COUNT, version="v44") == 1
    assert second.one(COUNT, version="(other)") == first.one(COUNT, version="(other)")
    assert second.by(BUSY, "slot") == {"0": 450e-9}
    assert watched.scrape(*jobs([45]), later=5000).one(BUSY) == 460e-9
    assert watched.scrape(otlp.message([otlp.span("x")]), later=9000).one(BUSY) is None
    saved = json.loads((watched.workspace.store / tally.SAVED_AS).read_text())
    assert saved["processes"]["known"] == saved["busy"]["counted_until"] == {}


def test_busy_time_is_the_union_whatever_the_order_of_arrival(watched):
    chance = random.Random(5)
    recorders = [Recorder(rank=rank) for rank in range(2)]
    kinds = ["kernel", "memcpy", "memset", "gpu_range"]

    def work():
        start_ns, duration_ns = chance.randrange(10**6), chance.choice([0, 100, 3000, 20_000])
        return kernel(start_ns, duration_ns, chance.randrange(2), chance.choice(kinds))

    batches = [r.batch(*(work() for _ in range(60))) for r in recorders for _ in range(4)]
    chance.shuffle(batches)
    for at in range(0, 8, 2):
        scrape = watched.scrape(*batches[at : at + 2])
    rows = watched.workspace.stored("select rank::text, device::text, busy_ns from gpu_timeline")
    assert scrape.by(BUSY, "rank", "device") == {row[:2]: row[2] / 1e9 for row in rows}
    assert len(rows) == 4


def test_busy_time_is_not_counted_twice_across_a_restart(watched):
    recorder = Recorder()
    watched.scrape(recorder.batch(kernel(0, 1000)))
    watched.restart()
    assert watched.scrape(recorder.batch(kernel(500, 1000))).one(BUSY) == 1500e-9


def test_another_senders_old_work_is_a_union_too(watched):
    watched.scrape(otlp.message([kernel(0, 1000)]))
    assert watched.scrape(otlp.message([kernel(500, 1000)])).one(BUSY) == 1500e-9


def test_old_work_takes_bounded_memory_and_is_never_overcounted():
    covered, busy = Coverage(), 0
    starts = np.arange(1, 200_001) * 100
    parts = np.split(starts, 20)
    for part in parts[:5] + parts[6:]:
        busy += covered.add(part, part + 40, 1000)
    assert covered._blocks.shape[1] < 6000
    busy += covered.add(parts[5], parts[5] + 40, 1000)  # a late batch
    assert busy == 200_000 * 40
    assert covered.add(starts, starts + 40, 1000) == 0
    long = covered.add(np.array([1_000_050]), np.array([9_000_050]), 1000)
    assert 0.99 * 4_800_000 < long <= 4_800_000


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


def test_counters_stand_through_compaction_retention_and_restarts(watched):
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
    watched.restart()
    assert watched.scrape().counters == before.counters
    assert totals(watched.scrape(step(recorder, 4))) == (5, 3500, 5)


@pytest.mark.parametrize("gone", ["log", "files"])
def test_commits_that_can_no_longer_be_read_are_made_up_from_the_rollups(watched, gone):
    recorder, folder = Recorder(), watched.workspace.store
    watched.scrape(step(recorder, 0))
    watched.store(step(recorder, 1))
    watched.store(step(recorder, 2))
    table = DeltaTable(folder)
    table.optimize.compact()
    if gone == "files":
        vacuum(table)
    else:
        expire_log(folder)
    assert totals(watched.scrape()) == (3, 700, 3)
    assert totals(watched.scrape(step(recorder, 3))) == (4, 1400, 4)


def ranges(names, second=0, duration_ns=1):
    return [event("range", name, duration_ns, 10**18 + second * 10**9) for name in names]


def test_a_recount_does_not_give_a_node_what_it_left_in_other(watched):
    watched.restart(http_metric_names=1)
    recorder = Recorder()
    watched.scrape(recorder.batch(*ranges("a", 0, 1000), *ranges("d" * 100)))
    before = watched.scrape(recorder.batch(*ranges("d", 0, 10**6)))
    assert before.by(COUNT, "name") == {"d": 1, "(other)": 100}
    watched.store(recorder.batch(*ranges("dd", 10)))
    watched.store(recorder.batch(*ranges("a", 20)))
    expire_log(watched.workspace.store)
    assert watched.scrape().by(COUNT, "name") == {"d": 3, "(other)": 101}


def test_a_recount_does_not_bring_back_a_version_that_made_way(watched, monkeypatch):
    monkeypatch.setattr(nodes, "MAX_RELEASES", 1)
    old, new = Recorder(version="old"), Recorder(version="new")
    watched.scrape(old.batch(*ranges("r" * 100)))
    assert watched.scrape(new.batch(*ranges("r")), later=700).by(COUNT, "version") == {"new": 1}
    watched.store(new.batch(*ranges("r")))
    watched.store(old.batch(*ranges("r", 10)))
    expire_log(watched.workspace.store)
    assert watched.scrape(later=3000).by(COUNT, "version") == {"new": 2, "(other)": 1}


def test_a_scrape_reads_only_what_is_new(watched):
    recorder = Recorder()
    watched.scrape(step(recorder, 0))
    for file in watched.workspace.store.glob("row_kind=[sr]*/*/*.parquet"):
        file.unlink()
    watched.restart()
    assert totals(watched.scrape(step(recorder, 1))) == (2, 1400, 2)


def test_the_first_scrape_reads_only_the_newest_spans(watched, monkeypatch):
    monkeypatch.setattr(tally, "_BACKLOG_FILES", 1)
    recorder = Recorder()
    watched.store(step(recorder, 0))
    os.unlink(DeltaStore(watched.workspace.store).files(RowKind.SPANS)[0])
    assert totals(watched.scrape(step(recorder, 1))) == (2, 700, 2)


def test_a_damaged_store_gives_no_figures_rather_than_still_ones(watched, caplog):
    recorder = Recorder()
    watched.scrape(step(recorder, 0))
    watched.store(step(recorder, 1))
    file = Path(DeltaStore(watched.workspace.store).files(RowKind.ROLLUPS)[-1])
    content = file.read_bytes()
    file.write_bytes(content[:100])
    scrape = watched.scrape()
    assert (scrape.one("store_readable"), scrape.one(COUNT)) == (0, None)
    assert file.name in caplog.text
    file.write_bytes(content)
    scrape = watched.scrape()
    assert (scrape.one(COUNT, name="step"), scrape.one("stored_events_total")) == (2, 6)


def test_damaged_counters_are_counted_anew(watched, caplog):
    watched.scrape(step(Recorder(), 0))
    (watched.workspace.store / tally.SAVED_AS).write_text('{"nodes": 3')
    watched.restart()
    assert totals(watched.scrape()) == (1, 700, 1)
    assert "counts anew" in caplog.text


@needs_real_traces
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
    found = wait_until(lambda: Scrape(server.get("/metrics").text).by(COUNT, "name"))
    assert found == {"a": 1, "(other)": 1}
    reply = server.get("/metrics", {"Accept-Encoding": "gzip"})
    assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    assert Scrape(gzip.decompress(reply.body).decode()).one(COUNT) == 2
    server.stop()
