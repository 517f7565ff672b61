"""Runs the benchmarks, or those named, prints the table, and exits with 1 if a target is missed."""

import os
import platform
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    export_cost,
    import_cost,
    ingest_cost,
    native_range_cost,
    range_cost,
    serve_cost,
    span_cost,
    sustained,
)
from benchmarks.harness import MB, Row, in_fresh_process, stored_and_lost

SECONDS = 10


def _recording_and_ingest(folder: Path) -> list[Row]:
    large, small = folder / "large", folder / "small"
    load = in_fresh_process(sustained.record, large / "spool", SECONDS)
    sdk = in_fresh_process(sustained.record_with_sdk, SECONDS)
    in_fresh_process(sustained.record, small / "spool", SECONDS / 10)
    os.sync()  # so that writing the spool out is not charged to what follows

    # A shared machine's speed varies, so the peer gets the best of three tries.
    peer = max((in_fresh_process(ingest_cost.peer, large) for _ in range(3)), key=lambda c: c.rate)
    cost = in_fresh_process(ingest_cost.ours, large)
    small_cost = in_fresh_process(ingest_cost.ours, small)
    stored, lost = stored_and_lost(large)
    stored_bytes = sum(file.stat().st_size for file in large.glob("store/**/*.parquet"))

    ratio = cost.rate / peer.rate
    kept_pace = load.ranges == sustained.PER_SECOND * SECONDS and load.seconds < SECONDS * 1.01
    return [
        Row(
            f"1M ranges a second for {SECONDS} s",
            f"{load.rate:,.0f}/s, {lost:,} lost",
            f"OTel SDK flat out: {sdk.rate:,.0f}/s, {sdk.ranges - (sdk.delivered or 0):,} lost",
            f"{stored:,} of {load.ranges:,} stored",
            "none lost",
            kept_pace and (stored, lost) == (load.ranges, 0),
        ),
        Row(
            "  added memory",
            f"{load.added_bytes / MB:.0f} MB",
            f"OTel SDK: {sdk.added_bytes / MB:.0f} MB",
            "",
            "under 64 MB",
            load.added_bytes < 64 * MB,
        ),
        Row(
            "spool to committed Parquet",
            f"{cost.rate:,.0f} spans/CPU-s",
            f"protobuf and a loop: {peer.rate:,.0f}",
            f"{ratio:.1f}x as many",
            "5x",
            ratio >= 5,
        ),
        Row(
            f"  peak memory, {small_cost.spans // MB}M and {cost.spans // MB}M spans",
            f"{small_cost.peak_bytes / MB:.0f} and {cost.peak_bytes / MB:.0f} MB",
            f"one batch at a time: {peer.peak_bytes / MB:.0f} MB",
            "",
            "under 1 GB",
            max(cost.peak_bytes, small_cost.peak_bytes) < 1000 * MB,
        ),
        Row("  stored, rollups included", f"{stored_bytes / stored:.1f} B a span", "", ""),
    ]


def _print(rows: list[Row]) -> None:
    lines = [["Work", "gputrail", "Peer", "Result", "Target"]]
    for row in rows:
        verdict = f"{row.target}: {'met' if row.met else 'MISSED'}" if row.target else ""
        lines.append([row.work, row.ours, row.peer, row.result, verdict])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


PARTS: dict[str, Callable[[Path], list[Row]]] = {
    "range": range_cost.run,
    "native": native_range_cost.run,
    "span": span_cost.run,
    "ingest": _recording_and_ingest,
    "import": import_cost.run,
    "export": export_cost.run,
    "serve": serve_cost.run,
}


def main() -> int:
    chosen = sys.argv[1:] or list(PARTS)
    if not set(chosen) <= set(PARTS):
        sys.exit(f"the benchmarks are: {', '.join(PARTS)}")
    for name in [name for name in os.environ if name.startswith(("GPUTRAIL_", "OTEL_"))]:
        del os.environ[name]
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    processor = model[1] if model else platform.machine()
    print(f"{processor}, {cores} cores, Python {platform.python_version()}")
    with tempfile.TemporaryDirectory(prefix="gputrail-bench-") as scratch:
        rows = [row for part in chosen for row in PARTS[part](Path(scratch, part))]
    _print(rows)
    return 0 if all(row.met for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
