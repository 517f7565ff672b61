"""Holds a store against what its producers say that they recorded."""

import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, field

import gputrail
from gputrail.schemas.store.tables import SCHEMAS

_RAW = """
    SELECT version, count(*), count(DISTINCT tag), max(tag)
    FROM (SELECT version, (attributes->>'tag')::BIGINT AS tag FROM spans WHERE NOT folded)
    GROUP BY version
"""
_FOLDED = "SELECT version, sum(execution_count) FROM folded GROUP BY version"
_LOST = "SELECT version, reason, events FROM losses"
_KINDS_BY_VERSION = " UNION ".join(
    f"SELECT version, '{kind}' FROM _{kind}"
    for kind, schema in SCHEMAS.items()
    if "version" in schema.names and kind != "deleted"
)

_ROLLUPS_THAT_DIFFER = """
    WITH executions AS (
        SELECT process, name, path, 1 AS n, duration_ns AS total, duration_ns AS least,
               duration_ns AS most, self_ns AS self
        FROM spans WHERE kind = 'range' AND NOT unfinished AND NOT folded
        UNION ALL
        SELECT process, name, path, execution_count, total_time_ns, min_time_ns, max_time_ns,
               self_time_ns
        FROM folded
    ), raw AS (
        SELECT process, name, path, [sum(n), sum(total), min(least), max(most), sum(self)] AS raw
        FROM executions GROUP BY ALL
    ), rolled AS (
        SELECT process, name, path, [
            sum(execution_count), sum(total_time_ns), min(min_time_ns), max(max_time_ns),
            sum(self_time_ns)
        ] AS rolled
        FROM node_windows GROUP BY ALL
    )
    SELECT process, path, rolled, raw FROM raw FULL JOIN rolled USING (process, name, path)
    WHERE raw IS DISTINCT FROM rolled LIMIT 5
"""


@dataclass
class Audit:
    recorded: int = 0
    raw: int = 0
    folded: int = 0
    lost: int = 0
    in_doubt: int = 0  # being recorded as their process was killed
    problems: list[str] = field(default_factory=list)


def audit(store_folder, producers):
    with gputrail.Store(store_folder) as store:
        raw, folded, losses, differing = (
            store.sql(query).fetchall() for query in (_RAW, _FOLDED, _LOST, _ROLLUPS_THAT_DIFFER)
        )
        kinds = store.sql(_KINDS_BY_VERSION).fetchall()
    deleted = {producer.name for producer in producers if producer.is_deleted}
    kept = [producer for producer in producers if not producer.is_deleted]
    found = _account(kept, {name: rest for name, *rest in raw}, dict(folded), losses)
    found.problems += [
        f"deletion: {name} still has {kind}" for name, kind in kinds if name in deleted
    ]
    for process, path, rolled, spans in differing:
        found.problems.append(f"rollups: {path} of {process} has {rolled}, and its spans {spans}")
    verified = subprocess.run(
        [sys.executable, "-m", "gputrail", "verify", "--store", store_folder],
        capture_output=True,
        text=True,
    )
    if verified.returncode != 0:
        found.problems.append(f"verify: {verified.stdout}{verified.stderr}".strip())
    return found


def _account(producers, raw, folded, losses):
    found, lost = Audit(), defaultdict(int)
    may_lose = {producer.name for producer in producers if producer.met_full_disk}
    for name, reason, events in losses:
        lost[name] += events or 0
        if reason not in ("spool_unwritable", "rationed") or name not in may_lose:
            found.problems.append(f"needless loss: {name} has {events} event(s) under {reason}")

    for producer in producers:
        name, (begun, recorded) = producer.name, producer.progress()
        rows, tags, last_tag = raw.pop(name, (0, 0, -1))
        accounted = rows + folded.get(name, 0) + lost[name]
        if rows != tags:
            found.problems.append(f"duplicates: {name} has {rows:,} spans for {tags:,} tags")
        if not recorded <= accounted <= begun or last_tag >= begun:
            found.problems.append(
                f"unaccounted: {name} recorded {recorded:,} events, but {rows:,} are raw (up to "
                f"tag {last_tag}), {folded.get(name, 0):,} folded and {lost[name]:,} in losses"
            )
        found.recorded += recorded
        found.in_doubt += begun - recorded
        found.raw += rows
        found.folded += folded.get(name, 0)
        found.lost += lost[name]
    found.problems += [f"unaccounted: no producer is called {name}" for name in raw]
    return found
