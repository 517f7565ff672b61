"""The rows of the store. They share one Delta table; each kind has its own files and columns.

Adding a column needs no new format version: readers take a column that a file lacks as NULL.
"""

from enum import StrEnum

import pyarrow as pa

STORE_FORMAT = 2

# Rollups cover windows of this length, by the time at which an execution began.
WINDOW_NS = 10_000_000_000

# Old ones are merged into windows of this length, and a recorder that is short of room sends such
# summaries. Their rows say so in `window_length_ns`.
COARSE_WINDOW_NS = 360 * WINDOW_NS

# Histogram bucket b holds durations in (2^((b-1)/32), 2^(b/32)] ns. Its geometric middle is within
# 1.1% of each of them.
BUCKETS_PER_DOUBLING = 32
ZERO_BUCKET = -1024

# A total in a rollup that does not fit. The views read it as NULL.
TOO_LARGE = 2**63 - 1

_INT = pa.int64()
_TEXT = pa.string()

LABELS = pa.schema(
    [
        ("service", _TEXT),
        ("version", _TEXT),
        ("host", _TEXT),
        ("pid", _INT),
        ("rank", _INT),
        ("process", _TEXT),
    ]
)

# What the native decoder gives. Ids are big-endian numbers, since counted ids then compress to
# almost nothing. `attributes` and the four columns after it hold JSON, as `resource` does.
DECODED = pa.schema(
    [
        ("thread_id", _INT),
        ("thread_name", _TEXT),
        ("kind", _TEXT),
        ("name", _TEXT),
        ("path", _TEXT),
        ("start_ns", _INT),
        ("duration_ns", _INT),
        ("self_ns", _INT),
        ("device", _INT),
        ("stream", _INT),
        ("step", _INT),
        ("bytes", _INT),
        ("address", _INT),
        ("in_use_bytes", _INT),
        ("flops", pa.float64()),
        ("cache_misses", _INT),
        ("unfinished", pa.bool_()),
        ("short_name", _TEXT),
        ("grid", _TEXT),
        ("block", _TEXT),
        ("correlation_id", _INT),
        ("graph_id", _INT),
        ("graph_node_id", _INT),
        ("allocator", _TEXT),
        ("folded", pa.bool_()),
        ("trace_id_high", _INT),
        ("trace_id_low", _INT),
        ("span_id", _INT),
        ("parent_span_id", _INT),
        ("color", _TEXT),
        ("capture_id", _TEXT),
        ("status", _TEXT),
        ("status_message", _TEXT),
        ("span_kind", _TEXT),
        ("attributes", _TEXT),
        ("events", _TEXT),
        ("links", _TEXT),
        ("scope", _TEXT),
        ("otlp_fields", _TEXT),
        ("resource", _TEXT),
    ]
)

SPANS = pa.schema([*LABELS, *DECODED])

HISTOGRAM_BUCKET = pa.struct([("bucket", pa.int16()), ("count", _INT)])
STEP_RUN = pa.struct([("first", _INT), ("last", _INT)])

# Partial totals: any number of rows may cover one node and window, and views merge them. Either all
# of a row's executions have a step, or none has. `steps` is the process's and not the node's: over
# the rows of a process and window, it lists the steps in which any node began.
ROLLUPS = pa.schema(
    [
        *LABELS,
        ("kind", _TEXT),
        ("name", _TEXT),
        ("short_name", _TEXT),
        ("path", _TEXT),
        ("device", _INT),
        ("window_ns", _INT),
        ("execution_count", _INT),
        ("error_count", _INT),
        ("total_time_ns", _INT),
        ("min_time_ns", _INT),
        ("max_time_ns", _INT),
        ("self_time_ns", _INT),
        ("memory_allocated", _INT),
        ("peak_memory", _INT),
        ("cache_misses", _INT),
        ("flops", pa.float64()),
        ("histogram", pa.list_(HISTOGRAM_BUCKET)),
        ("max_self_ns", _INT),
        ("first_step", _INT),
        ("last_step", _INT),
        ("steps", pa.list_(STEP_RUN)),
        ("window_length_ns", _INT),
    ]
)

# One file of rollups, added up by node so that `node_stats` need not read it. It is only a cache:
# a reader takes either file, and a file of these whose rollups are gone counts for nothing.
NODE_KEYS = ["service", "version", "kind", "name"]
NODE_TOTALS = pa.schema(
    ROLLUPS.field(name)
    for name in (
        *NODE_KEYS,
        *("short_name", "execution_count", "error_count", "total_time_ns", "min_time_ns"),
        *("max_time_ns", "self_time_ns", "memory_allocated", "peak_memory", "cache_misses"),
        *("flops", "histogram"),
    )
)

# The summaries of the executions that were folded. They are in the rollups too.
FOLDED = pa.schema([*ROLLUPS, ("start_ns", _INT), ("end_ns", _INT)])

# Memory in use, as partial as the rollups: the most that was seen in a window, and the last.
# `allocator` is `registered`, a framework's as its readings name it, or `device` for NVML's figure.
MEMORY_USE = pa.schema(
    [
        *LABELS,
        ("device", _INT),
        ("allocator", _TEXT),
        ("window_ns", _INT),
        ("peak_bytes", _INT),
        ("last_bytes", _INT),
        ("last_ns", _INT),
    ]
)

PHASES_WITH_WAITS = ("data", "forward", "backward", "optimizer", "checkpoint", "evaluation")

# Step records, which native/recorder/steps/step_records.h makes. A record is a step, several steps
# or a window, and all its rows have its `start_ns`. The view `steps` describes the figures.
STEPS = pa.schema(
    [
        *LABELS,
        *((name, _INT) for name in ("start_ns", "step")),
        # Its one row for the host. `step_count` is 0 for a window, and for a step that never ended.
        # If it is 1, `last_step` and `max_duration_ns` go unsaid.
        *((name, _INT) for name in ("last_step", "step_count", "duration_ns", "max_duration_ns")),
        *((f"{phase}_ns", _INT) for phase in ("data", "forward", "backward", "optimizer")),
        *(
            (f"{phase}_ns", _INT)
            for phase in ("checkpoint", "evaluation", "gc", "compile", "other")
        ),
        # The wait in ranges on the host, and its part in each of these phases, which is NULL for 0.
        ("rank_wait_ns", _INT),
        *((f"{phase}_wait_ns", _INT) for phase in PHASES_WITH_WAITS),
        *((name, _INT) for name in ("cpu_ns", "run_queue_ns", "throttled_ns", "rss_bytes")),
        # Its rows for a device, which have no `duration_ns`. From `busy_ns` on they add up: NULL is
        # 0, and a row may correct an earlier one. Work whose launch was not seen has no `step`.
        *((name, _INT) for name in ("device", "first_ns", "last_ns", "lead_in_ns", "busy_ns")),
        *((name, _INT) for name in ("compute_ns", "comm_ns", "min_exposed_comm_ns", "memcpy_ns")),
        *((name, _INT) for name in ("exposed_memcpy_ns", "graph_ns", "idle_late_ns")),
        *((name, _INT) for name in ("idle_waiting_ns", "idle_other_ns")),
        ("lacks_work", _INT),  # 1 if some of the record's work on any device may be missing
    ]
)

# The stepping thread's sampled stacks, which are no events. A row has those of one batch, up to
# `last_ns`, as a JSON array in `attributes`. The view `step_stacks` describes them.
STEP_STACKS = pa.schema([*LABELS, ("last_ns", _INT), ("attributes", _TEXT)])

# Reports that a process's steps have stopped or resumed, which are no events. `start_ns` is its
# last progress, `last_ns` the time of the report, and `attributes` is as docs/stalls.md says.
STALLS = pa.schema([*LABELS, ("start_ns", _INT), ("last_ns", _INT), ("attributes", _TEXT)])

# The ledger: a row for each batch that was stored. It has a sequence number or else a digest.
# `event_count` includes the folded. `captures` is a JSON array of its notes on captures.
# `steps` has the runs of steps in which it has markers, as those are in no rollup.
# A row with a `batch_count` stands for that many, and has the `sequence` and heartbeat of the last.
# Over such rows, `sequences` has the runs of a process's numbers, and `digests` the latest digests.
BATCHES = pa.schema(
    [
        *LABELS,
        ("resource", _TEXT),
        ("sequence", _INT),
        ("digest", _TEXT),
        ("event_count", _INT),
        ("unfinished_count", _INT),
        ("events_before", _INT),
        ("first_ns", _INT),
        ("last_ns", _INT),
        ("state", _TEXT),
        ("sources", pa.list_(_TEXT)),
        ("lost", pa.map_(_TEXT, _INT)),
        ("open_ranges", _TEXT),
        ("folded_count", _INT),
        ("captures", _TEXT),
        ("arrived_ns", _INT),
        ("batch_count", _INT),
        ("sequences", pa.list_(STEP_RUN)),
        ("digests", pa.list_(_TEXT)),
        ("steps", pa.list_(STEP_RUN)),
    ]
)

# Messages that could not be stored, each with its bytes if the pipeline had them.
REJECTS = pa.schema(
    [
        ("reason", _TEXT),
        ("origin", _TEXT),
        ("detail", _TEXT),
        ("message_count", _INT),
        ("payload", pa.binary()),
        ("arrived_ns", _INT),
    ]
)

# What was taken out of the store: rows of `removed_kind`, for their `age`, for the store's `size`,
# for room on its `disk`, as `deleted` by a deletion that is under way, or as `damaged`. Of the last
# only `row_count` is known. The counts are as the ledger's and the rollups' would be. `first_ns`
# and `last_ns` enclose the times at which the events began.
REMOVED = pa.schema(
    [
        *LABELS,
        ("removed_kind", _TEXT),
        ("reason", _TEXT),
        ("row_count", _INT),
        ("event_count", _INT),
        ("execution_count", _INT),
        ("first_ns", _INT),
        ("last_ns", _INT),
    ]
)

# What users have deleted, and when: a `kind` of `process` or `launch`, with its id in `name`. With
# a service and a version, it was only the process's rows that had those.
DELETED = pa.schema(
    [
        ("kind", _TEXT),
        ("name", _TEXT),
        ("service", _TEXT),
        ("version", _TEXT),
        ("arrived_ns", _INT),
    ]
)

_WINDOW_LENGTH = pa.field("window_length_ns", _INT)


class RowKind(StrEnum):
    SPANS = "spans"
    ROLLUPS = "rollups"
    NODE_TOTALS = "node_totals"
    FOLDED = "folded"
    MEMORY_USE = "levels"
    STEPS = "steps"
    STEP_STACKS = "step_stacks"
    STALLS = "stalls"
    BATCHES = "batches"
    REJECTS = "rejects"
    REMOVED = "removed"
    DELETED = "deleted"


RAW = (RowKind.SPANS, RowKind.FOLDED, RowKind.STEP_STACKS)
WINDOWED = (RowKind.ROLLUPS, RowKind.MEMORY_USE, RowKind.STEPS)
TOTALS = (*WINDOWED, RowKind.STALLS)  # a process's rows that outlast the raw ones

SCHEMAS = {
    RowKind.SPANS: SPANS,
    RowKind.ROLLUPS: ROLLUPS,
    RowKind.NODE_TOTALS: NODE_TOTALS,
    RowKind.FOLDED: FOLDED,
    RowKind.MEMORY_USE: MEMORY_USE.append(_WINDOW_LENGTH),
    RowKind.STEPS: STEPS,
    RowKind.STEP_STACKS: STEP_STACKS,
    RowKind.STALLS: STALLS,
    RowKind.BATCHES: BATCHES,
    RowKind.REJECTS: REJECTS,
    RowKind.REMOVED: REMOVED,
    RowKind.DELETED: DELETED,
}

# `day` is the UTC day of arrival, not of the events, so that old traces are kept as long as new.
PARTITIONS = pa.schema([("row_kind", _TEXT), ("day", _TEXT)])
TABLE = pa.unify_schemas([PARTITIONS, *SCHEMAS.values()])


def coded(schema: pa.Schema) -> pa.Schema:
    """Returns the schema with each text column as a dictionary."""
    as_codes = pa.dictionary(pa.int32(), pa.string())
    return pa.schema(f.with_type(as_codes) if pa.types.is_string(f.type) else f for f in schema)
