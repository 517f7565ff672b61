"""What the event budget does to the spool's growth, and to losses when ranges come flat out."""

import math
import os
import shutil
from pathlib import Path

from benchmarks import sustained
from benchmarks.harness import MB, Row, in_fresh_process, stored_and_lost

SECONDS = 10


def _spooled_bytes(folder: Path) -> int:
    return sum(batch.stat().st_size for batch in folder.glob("spool/*/*.otlp"))


def run(folder: Path) -> list[Row]:
    paced, flat_out, raw = (folder / name for name in ("paced", "flat-out", "raw"))
    in_fresh_process(sustained.record_all_raw, raw / "spool", SECONDS)
    raw_bytes = _spooled_bytes(raw)
    shutil.rmtree(raw)
    os.sync()
    load = in_fresh_process(sustained.record, paced / "spool", SECONDS)
    rush = in_fresh_process(sustained.record, flat_out / "spool", SECONDS, math.inf)
    paced_bytes, rush_bytes = _spooled_bytes(paced), _spooled_bytes(flat_out)
    stored, lost = stored_and_lost(flat_out)
    whole = stored_and_lost(paced) == (load.ranges, 0) and load.rate > 0.99 * sustained.PER_SECOND
    return [
        Row(
            "the spool at 1M ranges a second",
            f"{paced_bytes / SECONDS / MB:.1f} MB/s" + ("" if whole else " (LOSSES)"),
            f"with no budget: {raw_bytes / SECONDS / MB:.0f} MB/s",
            f"{paced_bytes / raw_bytes:.2f} of it",
            "a fifth, none lost",
            whole and paced_bytes * 5 <= raw_bytes,
        ),
        Row(
            "  added memory",
            f"{load.added_bytes / MB:.0f} MB",
            "",
            "",
            "under 64 MB",
            load.added_bytes < 64 * MB,
        ),
        Row(
            f"flat out from Python for {SECONDS} s",
            f"{rush.rate:,.0f}/s, {rush_bytes / SECONDS / MB:.1f} MB/s",
            "",
            f"{lost / rush.ranges:.2%} lost, {rush.ranges - stored - lost} unaccounted for",
            "under 1%, none",
            lost * 100 < rush.ranges == stored + lost,
        ),
    ]
