"""Spool to committed Parquet, beside parsing with protobuf and looping into Arrow."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.harness import Row, memory_bytes
from gputrail.app.ingest import ingest
from gputrail.schemas.config.settings import load_settings

PEER_BATCHES = 60
TRIES = 3


@dataclass(frozen=True)
class Cost:
    spans: int
    cpu_seconds: float
    peak_bytes: int

    @property
    def rate(self) -> float:
        return self.spans / self.cpu_seconds


def ours(folder: Path) -> Cost:
    """All of it: reading, decoding, the ledger, rollups, Parquet, fsync, commits and deleting."""
    settings = load_settings(store=folder / "store", spool=folder / "spool")
    began = time.process_time()
    spans = ingest(settings, once=True).events
    return Cost(spans, time.process_time() - began, memory_bytes("VmHWM"))


def peer(folder: Path) -> Cost:
    """Only as far as Arrow, with the files already read, and only the columns that have values."""
    messages = [
        batch.read_bytes() for batch in sorted(folder.glob("spool/*/*.otlp"))[:PEER_BATCHES]
    ]
    began = time.process_time()
    spans = sum(len(_to_arrow(message)) for message in messages)
    return Cost(spans, time.process_time() - began, memory_bytes("VmHWM"))


def best(tries: list[Cost]) -> Cost:
    """A shared machine's speed varies, so each side gets its best."""
    return max(tries, key=lambda cost: cost.rate)


def row(work: str, cost: Cost, other: Cost, times: int = 10) -> Row:
    rates = f"{cost.rate:,.0f} spans/CPU-s", f"protobuf and a loop: {other.rate:,.0f}"
    ratio = cost.rate / other.rate
    return Row(work, *rates, f"{ratio:.1f}x as many", f"{times}x", ratio >= times)


def _to_arrow(message: bytes) -> pa.Table:
    rows: list[tuple[Any, ...]] = []
    for resource in ExportTraceServiceRequest.FromString(message).resource_spans:
        for scope in resource.scope_spans:
            for span in scope.spans:
                path = step = self_ns = None
                for attribute in span.attributes:
                    key = attribute.key
                    if key == "gputrail.path":
                        path = attribute.value.string_value
                    elif key == "gputrail.step":
                        step = attribute.value.int_value
                    elif key == "gputrail.self_ns":
                        self_ns = attribute.value.int_value
                start = span.start_time_unix_nano
                duration = span.end_time_unix_nano - start
                ids = span.trace_id, span.span_id, span.parent_span_id
                rows.append((*ids, span.name, start, duration, path, step, self_ns))
    names = ["trace", "span", "parent", "name", "start", "duration", "path", "step", "self"]
    return pa.table(dict(zip(names, map(pa.array, zip(*rows, strict=True)), strict=True)))
