"""A timeline in Chrome's trace event JSON. native/offline/export writes the spans."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gputrail.schemas import native
from gputrail.schemas.models.exports import Extent
from gputrail.schemas.store import tables
from gputrail.sinks.exports import spans
from gputrail.sinks.query import filters
from gputrail.sinks.query.store import Store

# A double that counts microseconds holds each nanosecond up to here.
_EXACT_NS = 2**51
_DAY_NS = 86_400 * 10**9
_MANY_EVENTS = 3_000_000

_LABELS = ", ".join(tables.LABELS.names)
_COLUMNS = [c for c in spans.COLUMNS if c not in ("links", "scope", "otlp_fields", "resource")]


def perfetto(store: Store, extent: Extent, notes: list[str]) -> Iterator[bytes]:
    """Yield the events that overlap the time, uncut. It adds to `notes`, which the file repeats."""
    store.spill_early()
    last_ns = "start_ns + greatest(coalesce(duration_ns, 0) - 1, 0)"
    chosen = spans.condition(extent, last_ns=last_ns)
    store.sql(
        f"""
        CREATE OR REPLACE TEMP TABLE _exported AS
        SELECT
            {_LABELS},
            row_number() OVER (ORDER BY service, version, rank, host, min(start_ns), process)
                AS process_number,
            min(start_ns) AS first_ns, max({last_ns}) AS last_ns,
            count(start_ns) AS events, count(*) - count(start_ns) AS timeless,
            bool_or(kind IN ('alloc', 'free')) AS allocates,
            [{", ".join(f"count({name})" for name in _COLUMNS)}] AS filled
        FROM _spans WHERE {chosen} GROUP BY {_LABELS}
        """
    )
    processes = store.sql("FROM _exported ORDER BY process_number").to_arrow_table().to_pylist()
    timed = [process for process in processes if process["events"]]
    if not timed:
        raise spans.nothing_matches(store, "event with a time" if processes else "event", extent)
    base_ns = min(process["first_ns"] for process in timed)
    notes += _notes(processes, max(process["last_ns"] for process in timed) - base_ns)

    head = {"gputrailExport": 1, "baseTimeNanoseconds": base_ns, "displayTimeUnit": "ns"}
    head_text = json.dumps(head | {"otherData": {"warnings": notes}})[:-1]
    names = ",\n".join(json.dumps(event) for process in timed for event in _metadata(process))
    yield f'{head_text},\n"traceEvents": [\n{names}'.encode()

    if extent.steps is not None:  # a device's readings have no step
        stepless = spans.condition(replace(extent, steps=None))
        chosen = f"""({chosen}) OR (kind = 'sample' AND step IS NULL AND {stepless}
                                    AND start_ns BETWEEN first_ns AND last_ns)"""
    # The sort moves every column that it is given, NULL or not.
    counts = zip(_COLUMNS, *(process["filled"] for process in timed), strict=True)
    filled = [name for name, *found in counts if any(found) or extent.steps is not None]
    same = " AND ".join(f"s.{name} IS NOT DISTINCT FROM e.{name}" for name in tables.LABELS.names)
    rows = store.sql(
        f"""
        SELECT process_number, {spans.select_list(filled)}
        FROM (
            SELECT s.*, process_number, first_ns, last_ns
            FROM _spans AS s JOIN _exported AS e ON {same}
        )
        WHERE start_ns IS NOT NULL AND ({chosen})
        ORDER BY start_ns, duration_ns DESC NULLS LAST, span_id
        """
    )
    writer = native.ChromeExport(base_ns, len(processes))
    for count, columns in spans.batches(rows):
        yield writer.write(count, columns)
    if any(process["allocates"] for process in timed):
        yield from _memory_counters(store, extent, base_ns)
    yield b"\n]}\n"


def _notes(processes: list[dict[str, Any]], length_ns: int) -> list[str]:
    notes = []
    if timeless := sum(process["timeless"] for process in processes):
        notes.append(f"{timeless:,} span(s) have no start time, and are left out.")
    if length_ns >= _EXACT_NS:
        notes.append(
            f"these events are spread over {length_ns // _DAY_NS:,} days, so a viewer will round "
            "their times. Choose one run with --version, or with --since and --until."
        )
    if (events := sum(process["events"] for process in processes)) > _MANY_EVENTS:
        notes.append(
            f"{events:,} events may be more than a browser can open. Choose fewer with --steps, "
            "--rank, --since or --until."
        )
    return notes


def _metadata(process: dict[str, Any]) -> list[dict[str, Any]]:
    def formatted(*forms: tuple[str, str]) -> list[str]:
        return [form.format(process[label]) for label, form in forms if process[label] is not None]

    name = (
        " ".join(formatted(("service", "{}"), ("version", "{}"), ("rank", "rank {}"))) or "process"
    )
    if origin := formatted(("host", "{}"), ("pid", "pid {}")):
        name += f" ({', '.join(origin)})"
    labels = json.dumps({label: process[label] for label in tables.LABELS.names})
    common = {"ph": "M", "pid": process["process_number"]}
    return [
        common | {"name": "process_name", "args": {"name": name, "labels": labels}},
        common | {"name": "process_sort_index", "args": {"sort_index": common["pid"]}},
    ]


def _memory_counters(store: Store, extent: Extent, base_ns: int) -> Iterator[bytes]:
    """Yield the bytes in use as `gputrail memory` has them, with what was allocated earlier."""
    rows = store.sql(
        f"""
        WITH in_use AS (
            SELECT
                process_number, device, allocator, greatest(time_ns, first_ns) - {base_ns} AS at_ns,
                arg_max(live_bytes, time_ns) AS bytes
            FROM {filters.view_where("memory_timeline", extent.selection, bucket_ns=1)}
            JOIN (
                SELECT process, min(process_number) AS process_number,
                       min(first_ns) AS first_ns, max(last_ns) AS last_ns
                FROM _exported WHERE events > 0 GROUP BY process
            ) USING (process)
            WHERE allocator IN ('registered', 'driver') AND live_bytes IS NOT NULL
              AND time_ns <= last_ns + 1
            GROUP BY 1, 2, 3, 4
        )
        SELECT printf(
            e',\\n{{"ph":"C","name":"%s memory","pid":%d,"ts":%d.%03d,"args":{{"%s_bytes":%d}}}}',
            coalesce('GPU ' || device, 'host'), process_number, at_ns // 1000, at_ns % 1000,
            allocator, bytes
        )
        FROM in_use
        """
    )
    for batch in rows.to_arrow_reader(65_536):
        events = pa.ListArray.from_arrays([0, len(batch)], batch.column(0).cast(pa.binary()))
        yield pc.binary_join(events, b"")[0].as_py()
