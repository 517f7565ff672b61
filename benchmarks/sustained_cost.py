"""A million ranges a second, recorded and then ingested, for one second and for ten."""

import os
from pathlib import Path

from benchmarks import ingest_cost, sustained
from benchmarks.harness import MB, Row, in_fresh_process, stored_and_lost

SECONDS = 10


def _growth(small: tuple[float, int], large: tuple[float, int]) -> list[Row]:
    """Of CPU seconds and of bytes. The tenth that is allowed on top is for noise."""
    time, memory = (more / less for less, more in zip(small, large, strict=True))
    seconds = f"{small[0]:.2f} and {large[0]:.2f} CPU-s"
    sizes = f"{small[1] / MB:.0f} and {large[1] / MB:.0f} MB"
    return [
        Row("  ten times the data", seconds, "", f"{time:.1f}x", "at most 11x", time <= 11),
        Row("", sizes, "", f"{memory:.2f}x", "at most 1.1x", memory <= 1.1),
    ]


def run(folder: Path) -> list[Row]:
    large, small = folder / "large", folder / "small"
    load = in_fresh_process(sustained.record_all_raw, large / "spool", SECONDS)
    sdk = in_fresh_process(sustained.record_with_sdk, SECONDS)
    small_load = in_fresh_process(sustained.record_all_raw, small / "spool", SECONDS / 10)
    os.sync()  # so that writing the spool out is not charged to what follows

    peer = ingest_cost.best_of_peer(large)
    cost = in_fresh_process(ingest_cost.ours, large)
    small_cost = in_fresh_process(ingest_cost.ours, small)
    stored, lost = stored_and_lost(large)
    stored_bytes = sum(file.stat().st_size for file in large.glob("store/**/*.parquet"))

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
        *_growth(
            (small_load.cpu_seconds, small_load.added_bytes), (load.cpu_seconds, load.added_bytes)
        ),
        ingest_cost.row("spool to committed Parquet, ranges only", cost, peer),
        *_growth(
            (small_cost.cpu_seconds, small_cost.peak_bytes), (cost.cpu_seconds, cost.peak_bytes)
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
