"""Which coarser tiers a store's files have and lack, and how the rows of each are made."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from gputrail.pipeline.stages.merging import merge_node_windows, merge_nodes
from gputrail.pipeline.stages.steps import merge_steps
from gputrail.schemas.store.rows import (
    BLOCK_STEPS,
    COARSE_WINDOW_NS,
    MINUTE_NS,
    TIERS,
    RowKind,
    base_of,
)
from gputrail.sinks.storage.data_files import DataFile, Layout
from gputrail.sinks.storage.file_names import pair_tiers

# A file of fewer rows is read as soon as its tiers would be.
_WORTH_ADDING_UP = 5000

# Each takes rows of its tier or of any finer one.
REDUCTIONS: dict[RowKind, Callable[[pa.Table], pa.Table]] = {
    RowKind.NODE_MINUTES: partial(merge_node_windows, MINUTE_NS),
    RowKind.NODE_HOURS: partial(merge_node_windows, COARSE_WINDOW_NS),
    RowKind.NODE_TOTALS: merge_nodes,
    RowKind.STEP_MINUTES: partial(merge_steps, MINUTE_NS, block_steps=BLOCK_STEPS),
}


@dataclass(frozen=True)
class Lack:
    tier: RowKind
    of: DataFile
    source: DataFile  # the smallest file from which it can be made


def by_file(files: list[DataFile]) -> dict[DataFile, dict[RowKind, DataFile]]:
    """Maps each file that has tiers to the files of those."""
    by_path = {file.relative: file for file in files}
    found: dict[DataFile, dict[RowKind, DataFile]] = {}
    for tier in TIERS:
        bases, own = ([f.relative for f in files if f.kind == of] for of in (base_of(tier), tier))
        for base, path in pair_tiers(bases, own).items():
            found.setdefault(by_path[base], {})[tier] = by_path[path]
    return found


def with_tiers(going: list[DataFile], files: list[DataFile]) -> list[DataFile]:
    """The files that are `going`, and those among `files` that go with them."""
    tiers = by_file(files)
    return [*going, *(own for file in going for own in tiers.get(file, {}).values())]


def lacking(files: list[DataFile]) -> Iterator[Lack]:
    """A file that is not merged needs none, as it will soon go. One by the hour is its own
    minutes and hours."""
    tiers = by_file(files)
    for file in files:
        if not file.layout or (file.rows or 0) < _WORTH_ADDING_UP:
            continue
        source = file
        for tier in (tier for tier in TIERS if base_of(tier) == file.kind):
            if tier in tiers.get(file, {}):
                source = tiers[file][tier]
            elif tier is RowKind.NODE_TOTALS or file.layout is not Layout.HOURLY:
                yield Lack(tier, file, source)


def orphaned(files: list[DataFile]) -> list[DataFile]:
    """Lists the tiers of files that have gone, as after damage or another tool's rewrite."""
    in_use = {own for tiers in by_file(files).values() for own in tiers.values()}
    return [file for file in files if file.kind in TIERS and file not in in_use]
