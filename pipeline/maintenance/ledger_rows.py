"""Merges the ledger into fewer rows, from which every view gives the same answers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gputrail.pipeline.stages import ledger
from gputrail.pipeline.stages.arrays import numbers
from gputrail.pipeline.stages.groups import Groups
from gputrail.pipeline.stages.merging import joined_runs
from gputrail.schemas.store import tables
from gputrail.sinks.storage.data_files import conform


def merge_ledger(batches: pa.Table) -> pa.Table:
    """Rows stay apart by all that a query may filter on. Notes on captures stay as they are."""
    (rows,) = batches.combine_chunks().to_batches()
    sequence, events = numbers(rows["sequence"], -1), numbers(rows["event_count"], 0)
    has_notes = rows["captures"].is_valid().to_numpy(zero_copy_only=False)
    groups = Groups(
        [
            *(rows[name] for name in (*tables.LABELS.names, "resource", "state")),
            *(rows[name].is_null() for name in ("sequence", "events_before", "first_ns")),
            pa.array(events > 0),
            pa.array(numbers(rows["unfinished_count"], 0) > 0),
            pa.array(np.where(has_notes, np.arange(len(rows)), -1)),
        ]
    )
    order = np.lexsort((numbers(rows["arrived_ns"], 0), sequence))
    latest = order[groups.reduce(np.maximum, np.argsort(order))]
    last = rows.take(latest)

    merged = {name: last[name] for name in last.column_names}
    for name in ("event_count", "unfinished_count", "folded_count"):
        merged[name] = groups.sum_of_known(rows[name])
    merged["batch_count"] = pa.array(groups.total(numbers(rows["batch_count"], 1)))
    merged["first_ns"] = groups.extreme_of_known(np.minimum, rows["first_ns"])
    for name in ("last_ns", "arrived_ns"):
        merged[name] = groups.extreme_of_known(np.maximum, rows[name])
    # With `event_count`, it still gives the events up to the end of the last batch.
    earlier = groups.total(events) - events[latest]
    merged["events_before"] = pc.subtract(last["events_before"], pa.array(earlier))
    merged["lost"] = _most_lost(groups, rows["lost"], len(last))
    merged["sequences"] = _sequences(rows, groups, len(last))
    merged["steps"] = _steps(rows["steps"], groups, len(last))
    del merged["digest"], merged["digests"]
    parts = [conform(pa.table(merged), tables.BATCHES), *_digests(rows)]
    # Rows with no process are only there for their digests.
    return pa.concat_tables([parts[0].filter(last["process"].is_valid()), *parts[1:]])


def _most_lost(groups: Groups, lost: pa.Array, size: int) -> pa.Array:
    entries = lost.cast(pa.list_(pa.struct([lost.type.key_field, lost.type.item_field])))
    reasons, totals = entries.flatten().flatten()
    owners = groups.of_row[pc.list_parent_indices(entries).to_numpy()]
    found = pa.table({"owner": owners, "reason": reasons, "total": totals})
    most = found.group_by(["owner", "reason"], use_threads=False).aggregate([("total", "max")])
    most = most.sort_by("owner")
    offsets = np.searchsorted(most["owner"].to_numpy(), np.arange(size + 1)).astype(np.int32)
    keys, items = (most[name].combine_chunks() for name in ("reason", "total_max"))
    return pa.MapArray.from_arrays(offsets, keys, items)


def _sequences(rows: pa.RecordBatch, groups: Groups, size: int) -> pa.Array:
    """All of a process's runs go on one of its rows, where they can join."""
    processes = Groups([rows["process"]])
    keeper = processes.reduce(np.minimum, groups.of_row)[processes.of_row]
    numbered = np.flatnonzero(rows["sequence"].is_valid().to_numpy(zero_copy_only=False))
    own = numbers(rows["sequence"], 0)[numbered]
    firsts, lasts = (part.to_numpy() for part in rows["sequences"].flatten().flatten())
    owners = keeper[np.append(numbered, pc.list_parent_indices(rows["sequences"]).to_numpy())]
    return joined_runs(owners, np.append(own, firsts), np.append(own, lasts), size)


def _steps(steps: pa.Array, groups: Groups, size: int) -> pa.Array:
    firsts, lasts = (part.to_numpy() for part in steps.flatten().flatten())
    owners = groups.of_row[pc.list_parent_indices(steps).to_numpy()]
    return joined_runs(owners, firsts, lasts, size)


def _digests(rows: pa.RecordBatch) -> list[pa.Table]:
    """Makes one row with as many of the latest digests as a worker remembers, if any."""
    single = np.flatnonzero(rows["digest"].is_valid().to_numpy(zero_copy_only=False))
    owners = np.append(pc.list_parent_indices(rows["digests"]).to_numpy(), single)
    if len(owners) == 0:
        return []
    digests = pa.concat_arrays([rows["digests"].flatten(), rows["digest"].drop_null()])
    arrived = numbers(rows["arrived_ns"], 0)[owners]
    digests = digests.take(np.argsort(arrived, kind="stable")[-ledger.MAX_DIGESTS :])
    row = {
        "event_count": [0],
        "arrived_ns": [arrived.max()],
        "digests": pa.ListArray.from_arrays([0, len(digests)], digests),
    }
    return [conform(pa.table(row), tables.BATCHES)]


def merge_removed(removed: pa.Table) -> pa.Table:
    (rows,) = removed.combine_chunks().to_batches()
    keys = [*tables.LABELS.names, "removed_kind", "reason"]
    groups = Groups([rows[key] for key in keys])
    first = groups.reduce(np.minimum, np.arange(len(rows)))
    merged = {key: rows[key].take(first) for key in keys}
    for name in ("row_count", "event_count", "execution_count"):
        merged[name] = groups.sum_of_known(rows[name])
    merged["first_ns"] = groups.extreme_of_known(np.minimum, rows["first_ns"])
    merged["last_ns"] = groups.extreme_of_known(np.maximum, rows["last_ns"])
    return conform(pa.table(merged), tables.REMOVED)
