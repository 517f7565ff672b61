"""The rows of the store as Arrow's schemas. rows.py declares and describes their columns."""

import pyarrow as pa

from gputrail.schemas.store import rows
from gputrail.schemas.store.rows import RowKind

HISTOGRAM_BUCKET = pa.struct([("bucket", pa.int16()), ("count", pa.int64())])
STEP_RUN = pa.struct([("first", pa.int64()), ("last", pa.int64())])

_TYPES = {
    rows.INT: pa.int64(),
    rows.FLOAT: pa.float64(),
    rows.FLAG: pa.bool_(),
    rows.TEXT: pa.string(),
    rows.BYTES: pa.binary(),
    rows.TEXTS: pa.list_(pa.string()),
    rows.COUNTS: pa.map_(pa.string(), pa.int64()),
    rows.HISTOGRAM: pa.list_(HISTOGRAM_BUCKET),
    rows.RUNS: pa.list_(STEP_RUN),
}


def _schema(columns: dict[str, str]) -> pa.Schema:
    return pa.schema((name, _TYPES[type_]) for name, type_ in columns.items())


SCHEMAS = {kind: _schema(columns) for kind, columns in rows.COLUMNS.items()}

LABELS = _schema(rows.LABELS)
DECODED = _schema(rows.DECODED)
MEMORY_USE = _schema(rows.MEMORY_USE)  # as it is ingested, with no `window_length_ns`
SPANS = SCHEMAS[RowKind.SPANS]
ROLLUPS = SCHEMAS[RowKind.ROLLUPS]
NODE_TOTALS = SCHEMAS[RowKind.NODE_TOTALS]
FOLDED = SCHEMAS[RowKind.FOLDED]
STEPS = SCHEMAS[RowKind.STEPS]
STEP_STACKS = SCHEMAS[RowKind.STEP_STACKS]
STALLS = SCHEMAS[RowKind.STALLS]
BATCHES = SCHEMAS[RowKind.BATCHES]
REJECTS = SCHEMAS[RowKind.REJECTS]
REMOVED = SCHEMAS[RowKind.REMOVED]
DELETED = SCHEMAS[RowKind.DELETED]

# `day` is the UTC day of arrival, not of the events, so that old traces are kept as long as new.
PARTITIONS = pa.schema([("row_kind", pa.string()), ("day", pa.string())])
TABLE = pa.unify_schemas([PARTITIONS, *SCHEMAS.values()])


def coded(schema: pa.Schema) -> pa.Schema:
    """Returns the schema with each text column as a dictionary."""
    as_codes = pa.dictionary(pa.int32(), pa.string())
    return pa.schema(f.with_type(as_codes) if pa.types.is_string(f.type) else f for f in schema)
