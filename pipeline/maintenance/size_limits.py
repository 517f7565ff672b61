"""What gives way at the size cap or on a full disk: raw data, then fine windows, then totals."""

from dataclasses import dataclass

from gputrail.pipeline.maintenance import plan
from gputrail.pipeline.maintenance.plan import Limits, Rewrite
from gputrail.schemas.config.retention import Retention
from gputrail.schemas.store.rows import RAW, TOTALS, RowKind
from gputrail.sinks.storage.data_files import DataFile
from gputrail.sinks.storage.space import Space

# Totals are made smaller when they fill this much of the limit. Until that no longer helps, the
# newest raw data keeps the rest.
_TOTALS_SHARE = 0.9

# Rejected messages and the ledger cannot push the totals below this much of the size cap.
_SAFE_SHARE = 0.5


@dataclass(frozen=True)
class Drop:
    files: list[DataFile]
    reason: str  # as in the view `expired`


def next_step(
    files: list[DataFile], space: Space, retention: Retention, now_ns: int, limits: Limits
) -> Drop | Rewrite | None:
    """Returns the next step, if one is needed. `files` are oldest first.

    Only the size cap takes totals. A disk that is short of space may have been filled by others.
    """
    not_raw = space.windows + space.totals
    raw = [file for file in files if file.kind in RAW]

    def drop_raw(totals_share: float) -> Drop | None:
        """Drops raw data so that it fits beside the totals, counted up to this share of a limit."""
        for reason, limit, floor in [
            ("size", space.cap, 0),
            ("disk", space.disk_limit, space.disk_floor),
        ]:
            if going := _oldest_raw(raw, limit - min(not_raw, totals_share * limit), floor):
                return Drop(going, reason)
        return None

    if drop := drop_raw(_TOTALS_SHARE):
        return drop
    if not_raw > _TOTALS_SHARE * space.limit:
        others = [file for file in files if file.kind not in RAW]
        merges = plan.rewrites(others, retention, now_ns, limits, thorough=True)
        if job := plan.coarsening(files, retention, limits) or next(merges, None):
            return job
    if drop := drop_raw(1):
        return drop
    going = _oldest_totals(files, space)
    return Drop(going, "size") if going else None


def _oldest_raw(raw: list[DataFile], at_most: float, at_least: float) -> list[DataFile]:
    """Summaries go only with a later file of spans, or what was folded would look like idleness."""
    left = sum(file.size_bytes for file in raw)
    going: list[DataFile] = []
    summaries: list[DataFile] = []
    spans_left = sum(file.kind == RowKind.SPANS for file in raw)
    for file in raw:
        if file.kind == RowKind.FOLDED and spans_left:
            summaries.append(file)
            continue
        together = [file, *summaries] if file.kind == RowKind.SPANS else [file]
        size = sum(each.size_bytes for each in together)
        if left <= at_most or left - size < at_least:
            break
        going += together
        left -= size
        if file.kind == RowKind.SPANS:
            spans_left, summaries = spans_left - 1, []
    return going


def _oldest_totals(files: list[DataFile], space: Space) -> list[DataFile]:
    totals = [file for file in files if file.kind in TOTALS]
    size = sum(file.size_bytes for file in totals)
    excess = space.totals - space.cap
    rejects = [file for file in files if file.kind == RowKind.REJECTS]
    if sum(file.size_bytes for file in rejects) > (1 - _TOTALS_SHARE) * space.cap:
        return _covering(rejects, excess)
    return _covering(totals, min(excess, size - _SAFE_SHARE * space.cap))


def _covering(files: list[DataFile], size_bytes: float) -> list[DataFile]:
    chosen = []
    for file in files:
        if size_bytes <= 0:
            break
        chosen.append(file)
        size_bytes -= file.size_bytes
    return chosen
