"""Runs the benchmarks, or those named, prints the table, and exits with 1 if a target is missed."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    budget_cost,
    export_cost,
    fleet_cost,
    import_cost,
    ingest_cost,
    native_range_cost,
    range_cost,
    sampler_cost,
    serve_cost,
    span_cost,
    sustained,
)
from benchmarks.harness import (
    MB,
    Row,
    forget_settings,
    in_fresh_process,
    print_rows,
    stored_and_lost,
)

SECONDS = 10


def _recording_and_ingest(folder: Path) -> list[Row]:
    large, small = folder / "large", folder / "small"
    load = in_fresh_process(sustained.record_all_raw, large / "spool", SECONDS)
    sdk = in_fresh_process(sustained.record_with_sdk, SECONDS)
    in_fresh_process(sustained.record_all_raw, small / "spool", SECONDS / 10)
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
            f"1M ranges a second for {SECONDS} s, all raw",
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


PARTS: dict[str, Callable[[Path], list[Row]]] = {
    "range": range_cost.run,
    "native": native_range_cost.run,
    "span": span_cost.run,
    "budget": budget_cost.run,
    "sampler": sampler_cost.run,
    "ingest": _recording_and_ingest,
    "fleet": fleet_cost.run,
    "import": import_cost.run,
    "export": export_cost.run,
    "serve": serve_cost.run,
}


def main() -> int:
    chosen = sys.argv[1:] or list(PARTS)
    if not set(chosen) <= set(PARTS):
        sys.exit(f"the benchmarks are: {', '.join(PARTS)}")
    forget_settings()
    with tempfile.TemporaryDirectory(prefix="gputrail-bench-") as scratch:
        rows = [row for part in chosen for row in PARTS[part](Path(scratch, part))]
    return print_rows(rows)


if __name__ == "__main__":
    sys.exit(main())
