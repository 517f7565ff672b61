"""Reports of stalls, as rows."""

import json
from typing import Any

import pyarrow as pa

from gputrail.schemas.store import attributes, tables


def stall_rows(batches: list[dict[str, Any]]) -> pa.Table:
    """Returns a row of tables.STALLS for each report in these batches that can be read."""
    rows = [
        batch | {"start_ns": 0, "last_ns": 0} | marker | {"attributes": report}
        for batch in batches
        for marker in json.loads(batch.get("stalls") or "[]")
        if (report := _checked(marker.get("attributes", {}).get(attributes.STALL)))
    ]
    return pa.Table.from_pylist(rows, tables.STALLS)


def _checked(text: Any) -> str | None:
    """Anyone can send a report, and one that is not strict JSON would fail every query of them."""
    try:
        report = json.loads(text)
        if not isinstance(report["state"], str):
            return None
        strict = json.dumps(report, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return strict.encode(errors="replace").decode()
