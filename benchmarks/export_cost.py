"""Each export of a store of training steps, beside the usual ways to write the same spans."""

import json
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import kineto_trace
from benchmarks.harness import MB, Row, in_fresh_process, memory_bytes

TRACE_BYTES = 1000 * MB
LOOP_SPANS = 100_000
NOWHERE = "/dev/null"  # so that the disk is not what is measured

_COLUMNS = (
    "kind, name, pid, thread_id, start_ns, duration_ns, trace_id, span_id, parent_span_id, path, "
    "self_ns, step, device, stream, correlation_id, attributes"
)


@dataclass(frozen=True)
class Cost:
    spans: int
    seconds: float
    peak_bytes: int

    @property
    def rate(self) -> float:
        return self.spans / self.seconds


def fill(folder: Path) -> int:
    from gputrail.app.import_files import import_files
    from gputrail.schemas.config.settings import load_settings
    from gputrail.sinks.query.store import Store

    folder.mkdir(parents=True)
    kineto_trace.write(folder / "trace.json", TRACE_BYTES)
    settings = load_settings(store=folder / "store")
    import_files(settings, [folder / "trace.json"], None, None, lambda *_: None)
    (folder / "trace.json").unlink()
    with Store(folder / "store") as store:
        return int(store.sql("SELECT count(*) FROM spans").fetchall()[0][0])


def ours(folder: Path, spans: int, *arguments: str) -> Cost:
    """The whole command, but for loading the libraries."""
    import gputrail.app.query  # noqa: F401
    from gputrail.cli.main import app

    places = ["--store", str(folder / "store"), "--spool", str(folder / "spool")]
    began = time.perf_counter()
    app(["export", *arguments, *places], standalone_mode=False)
    return Cost(spans, time.perf_counter() - began, memory_bytes("VmHWM"))


def duckdb_json(folder: Path, spans: int) -> Cost:
    """Sorted JSON lines of the main columns: less than a trace needs, with no lanes or arrows."""
    from gputrail.sinks.query.store import Store

    began = time.perf_counter()
    with Store(folder / "store") as store:
        store.sql(
            f"COPY (SELECT {_COLUMNS} FROM spans ORDER BY start_ns) "
            f"TO '{NOWHERE}' (FORMAT json, USE_TMP_FILE false)"
        )
    return Cost(spans, time.perf_counter() - began, memory_bytes("VmHWM"))


def official_classes(folder: Path, as_json: bool) -> Cost:
    """A loop that fills OpenTelemetry's classes. Reading the rows is not timed."""
    from google.protobuf.json_format import MessageToDict
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    from gputrail.sinks.query.store import Store

    with Store(folder / "store") as store:
        table = store.sql(f"SELECT {_COLUMNS} FROM spans LIMIT {LOOP_SPANS}").to_arrow_table()
    batches = [batch.to_pylist() for batch in table.to_batches(2048)]
    fields = {str: "string_value", int: "int_value", float: "double_value"}
    began = time.perf_counter()
    for rows in batches:
        request = ExportTraceServiceRequest()
        spans = request.resource_spans.add().scope_spans.add().spans
        for row in rows:
            start_ns = row.pop("start_ns")
            span = spans.add(
                name=row.pop("name"),
                trace_id=bytes.fromhex(row.pop("trace_id")),
                span_id=bytes.fromhex(row.pop("span_id")),
                parent_span_id=bytes.fromhex(row.pop("parent_span_id") or ""),
                start_time_unix_nano=start_ns,
                end_time_unix_nano=start_ns + row.pop("duration_ns"),
            )
            others = json.loads(row.pop("attributes") or "{}")
            for key, value in (row | others).items():
                if value is not None and key != "pid":
                    setattr(span.attributes.add(key=key).value, fields[type(value)], value)
        json.dumps(MessageToDict(request)) if as_json else request.SerializeToString()
    return Cost(len(table), time.perf_counter() - began, memory_bytes("VmHWM"))


def run(folder: Path) -> list[Row]:
    spans = in_fresh_process(fill, folder)

    def export(*arguments: str) -> Cost:
        return in_fresh_process(ours, folder, spans, *arguments)

    def spell(cost: Cost) -> str:
        return f"{cost.rate:,.0f} spans/s, {cost.peak_bytes / MB:.0f} MB"

    def beside(work: str, cost: Cost, name: str, peer: Cost) -> Row:
        ratio = f"{cost.rate / peer.rate:.1f}x as many"
        is_small = cost.peak_bytes < 1000 * MB
        return Row(work, spell(cost), f"{name}: {spell(peer)}", ratio, "under 1 GB", is_small)

    rows = [
        beside(
            f"export {spans / MB:.1f}M spans to Perfetto",
            export("perfetto", "-o", NOWHERE),
            "DuckDB's sorted JSON",
            in_fresh_process(duckdb_json, folder, spans),
        ),
        *(
            beside(
                f"  to OTLP {encoding}",
                export("otlp", "--encoding", encoding, "-o", NOWHERE),
                "official classes",
                in_fresh_process(official_classes, folder, encoding == "json"),
            )
            for encoding in ("protobuf", "json")
        ),
        Row("  to Parquet", spell(export("parquet", "-o", str(folder / "plain"))), "", ""),
        Row("  to pprof", f"{export('pprof', '-o', NOWHERE).seconds:.2f} s", "", ""),
    ]
    shutil.rmtree(folder)
    return rows
