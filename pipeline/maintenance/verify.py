"""Checks that a store's files can be read, and agree with each other."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from gputrail.pipeline.maintenance.retention import paths_by_kind
from gputrail.schemas.config.settings import DEFAULT_QUERY_BYTES
from gputrail.schemas.errors import DamagedFile
from gputrail.schemas.store.rows import (
    BLOCK_STEPS,
    COARSE_WINDOW_NS,
    COLUMNS,
    MINUTE_NS,
    TIERS,
    TOO_LARGE,
    RowKind,
)
from gputrail.sinks.query.database import Database
from gputrail.sinks.storage.delta import DeltaStore

_MAX_LISTED = 10

_COUNTS = """
    SELECT process, sum(listed), sum(events), sum(rolled), sum(executions) FROM (
        SELECT process, sum(event_count) AS listed FROM _batches GROUP BY ALL
        UNION ALL BY NAME
        SELECT process, count(*) AS events, count(duration_ns) FILTER (NOT unfinished) AS executions
        FROM _spans WHERE folded IS NOT true GROUP BY ALL
        UNION ALL BY NAME
        SELECT process, sum(execution_count) AS events, events AS executions FROM _folded
        GROUP BY process
        UNION ALL BY NAME
        SELECT process, sum(execution_count) AS rolled FROM _rollups GROUP BY ALL
        UNION ALL BY NAME
        SELECT process, event_count AS events,
               if(removed_kind = 'rollups', execution_count, 0) AS rolled,
               execution_count - rolled AS executions
        FROM _removed
    )
    WHERE process IS NOT NULL GROUP BY process ORDER BY process
"""

_STORED_TWICE = """
    WITH runs AS (
        SELECT process, run.first::HUGEINT AS first, run.last::HUGEINT AS last FROM (
            SELECT process, unnest(coalesce(sequences, [{first: sequence, last: sequence}])) AS run
            FROM _batches WHERE sequence IS NOT NULL OR sequences IS NOT NULL
        )
    ), numbers AS (
        SELECT process, sum(greatest(0, last - greatest(first - 1, reached))) AS numbered FROM (
            SELECT *, max(last) OVER (
                PARTITION BY process ORDER BY first, last
                ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW
            ) AS reached
            FROM runs
        )
        GROUP BY ALL
    )
    SELECT process, sum(coalesce(batch_count, 1)) AS listed, any_value(numbered)
    FROM _batches JOIN numbers USING (process) WHERE sequence IS NOT NULL
    GROUP BY process HAVING listed != any_value(numbered) ORDER BY process
"""

_KEYS = "process, kind, name, path, device"
_FIGURES = """
    sum(execution_count), _total(total_time_ns), min(min_time_ns), max(max_time_ns),
    _total(self_time_ns), _total(memory_allocated), sum(error_count), sum(in_histogram)
"""

# A process is compared by the hour if any of its windows are, and only after all that has expired.
_DIFFERENT = f"""
    WITH terms AS MATERIALIZED (
        SELECT process, _length(max(window_length_ns)) AS length_ns, max(last_ns) AS gone_ns
        FROM (
            SELECT DISTINCT process, window_length_ns FROM _rollups
            UNION ALL BY NAME SELECT process, last_ns FROM _removed
        )
        GROUP BY process
    ), summed AS NOT MATERIALIZED (
        SELECT *, list_sum([cell.count FOR cell IN histogram]) AS in_histogram FROM (
            SELECT true AS is_rollup, * FROM _rollups
            UNION ALL BY NAME SELECT false AS is_rollup, * FROM _folded
        )
        UNION ALL BY NAME
        SELECT
            false AS is_rollup, {_KEYS}, start_ns AS window_ns, 1 AS execution_count,
            duration_ns AS total_time_ns, duration_ns AS min_time_ns, duration_ns AS max_time_ns,
            self_ns AS self_time_ns, if(status = 'error', 1, 0) AS error_count, 1 AS in_histogram,
            if(_is_transfer(kind), 0, coalesce(bytes, 0)) AS memory_allocated
        FROM _spans WHERE duration_ns IS NOT NULL AND NOT unfinished AND folded IS NOT true
    ), sides AS (
        SELECT is_rollup, {_KEYS}, window_ns - window_ns % _length(length_ns) AS from_ns,
               row({_FIGURES}) AS figures, sum(execution_count) AS executions
        FROM summed LEFT JOIN terms USING (process)
        WHERE coalesce(window_ns - window_ns % _length(length_ns) > gone_ns, true)
        GROUP BY is_rollup, {_KEYS}, from_ns
    )
    SELECT process, kind, name, from_ns,
           coalesce(sum(executions) FILTER (is_rollup), 0) AS rolled,
           coalesce(sum(executions) FILTER (NOT is_rollup), 0) AS raw
    FROM sides GROUP BY {_KEYS}, from_ns
    HAVING (count(*) = 1 OR min(figures) IS DISTINCT FROM max(figures))
       AND NOT ($lacks_raw AND raw < rolled OR $lacks_rollups AND rolled < raw)
       AND NOT ($lacks_raw AND $lacks_rollups)
    ORDER BY ALL LIMIT {_MAX_LISTED}
"""

_NODES = "kind, name, service, version"
_NODE_FIGURES = f"{_FIGURES}, max(peak_memory), _total(cache_misses)"
_WINDOWS = f"{_NODES}, process, device, window_length_ns, window_ns // "

# For each tier, what it keeps apart and the figures that it adds up.
_IN_TIERS = {
    RowKind.NODE_MINUTES: (f"{_WINDOWS}{MINUTE_NS}", _NODE_FIGURES),
    RowKind.NODE_HOURS: (f"{_WINDOWS}{COARSE_WINDOW_NS}", _NODE_FIGURES),
    RowKind.NODE_TOTALS: (_NODES, _NODE_FIGURES),
    RowKind.STEP_MINUTES: (
        f"process, device, start_ns // {MINUTE_NS}, step // {BLOCK_STEPS}",
        "_total(step_count), _total(duration_ns), _total(rank_wait_ns), _total(busy_ns)",
    ),
}


@dataclass
class Verdict:
    files: int = 0
    events: int = 0
    damaged: list[DamagedFile] = field(default_factory=list)
    disagreements: list[str] = field(default_factory=list)
    set_aside: list[str] = field(default_factory=list)  # the kinds of rows that damage has cost


def verify(store: DeltaStore, memory_bytes: int = DEFAULT_QUERY_BYTES) -> Verdict:
    """Reads every page of one version of the store, and changes nothing."""
    store.refresh()
    files = [file for file in store.data_files() if file.kind in set(RowKind)]
    verdict = Verdict(len(files))
    for file in files:
        try:
            file.check(every_page=True)
        except DamagedFile as damage:
            verdict.damaged.append(damage)
    if verdict.damaged:
        return verdict
    with Database(paths_by_kind(files), memory_bytes=memory_bytes) as rows:
        lacking = dict(
            rows.sql(
                """SELECT removed_kind, if(count(row_count) = count(*), sum(row_count), 2**63)
                   FROM _removed WHERE reason = 'damaged' GROUP BY ALL ORDER BY ALL"""
            ).fetchall()
        )
        verdict.set_aside = list(lacking)
        [(verdict.events,)] = rows.sql(
            "SELECT coalesce(sum(event_count), 0) FROM _batches"
        ).fetchall()
        verdict.disagreements = list(_disagreements(rows, lacking))
    return verdict


def _added_up_wrong(rows: Database, tier: RowKind, finer: RowKind) -> int:
    keys, figures = _IN_TIERS[tier]
    cells = ", list_sum([cell.count FOR cell IN histogram]) AS in_histogram"
    own, expected = (
        f"""SELECT row({keys}) AS key, row({figures}) AS figures
            FROM (SELECT *{cells if "histogram" in COLUMNS[kind] else ""} FROM _{kind})
            GROUP BY {keys}"""
        for kind in (tier, finer)
    )
    [(count,)] = rows.rows(
        f"""SELECT count(*) FROM ({own}) AS own FULL JOIN ({expected}) AS expected USING (key)
            WHERE own.figures IS DISTINCT FROM expected.figures"""
    )
    return int(count)


def _disagreements(rows: Database, lacking: dict[str, float]) -> Iterator[str]:
    """A file that was set aside explains too few rows of its kind, and never too many."""
    for process, listed, numbers in rows.sql(_STORED_TWICE).limit(_MAX_LISTED).fetchall():
        yield f"process {process}: the ledger has {listed:,} batches for {numbers:,} numbers"
    for tier, finer in TIERS.items():
        if wrong := _added_up_wrong(rows, tier, finer):
            yield f"{wrong:,} of the store's {tier} differ from its {finer}"

    lacks_raw = RowKind.SPANS in lacking or RowKind.FOLDED in lacking
    lacks_rollups = RowKind.ROLLUPS in lacking
    found, short = [], 0
    if RowKind.REMOVED in lacking:
        return  # what has expired is not known
    for process, *counts in rows.sql(_COUNTS).fetchall():
        listed, events, rolled, executions = (count or 0 for count in counts)
        if max(listed, rolled) >= TOO_LARGE:
            continue
        short += max(listed - events, 0)
        if listed != events and not (lacks_raw if events < listed else RowKind.BATCHES in lacking):
            found.append(
                f"process {process}: the ledger has {listed:,} events, but its spans and summaries "
                f"come to {events:,}"
            )
        if rolled != executions and not (lacks_raw if executions < rolled else lacks_rollups):
            found.append(
                f"process {process}: its rollups have {rolled:,} executions, but its spans and "
                f"summaries come to {executions:,}"
            )
    yield from found[:_MAX_LISTED]
    if lacks_raw and RowKind.FOLDED not in lacking and short > lacking[RowKind.SPANS]:
        yield f"{short:,} events are missing, which is more than the damaged files held"

    excuses = {"lacks_raw": lacks_raw, "lacks_rollups": lacks_rollups}
    for process, kind, name, from_ns, rolled, raw in rows.sql(_DIFFERENT, excuses).fetchall():
        how = f"{rolled:,} executions against {raw:,}" if rolled != raw else "in its totals"
        yield (
            f"process {process}: the rollup of the {kind} {name[:80]!r} at {from_ns} differs from "
            f"its spans and summaries ({how})"
        )
