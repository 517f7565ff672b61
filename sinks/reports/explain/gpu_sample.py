"""A close look at the GPU's gaps, in a sample of raw steps that is bounded however long the run."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import duckdb
import pyarrow as pa

from gputrail.schemas import native
from gputrail.schemas.models.reports import Selection
from gputrail.sinks.query import filters
from gputrail.sinks.query.connection import limited_connection
from gputrail.sinks.query.filters import literal
from gputrail.sinks.reports.explain.judged import PARTS, WORK, Judged, Process, is_of

# The latest so many kernels, copies and memsets of a process are looked at.
_MAX_WORK = 100_000
# A host that launches nothing for this long is not held up by launching. The model's own code
# gets longer, as it has some work for the host too.
LONG_GAP_NS, _LONG_GAP_IN_WORK_NS = 2_000_000, 20_000_000
# Queued work starts within this time of the work before it, unless it waits for something.
_START_NS = 20_000

_NAME = re.compile(r"(?:\\.|[^/\\])+", re.DOTALL)
_PHASES_OF_PATHS = pa.schema([("host_path", pa.string()), ("found", pa.list_(pa.string()))])

# A row of `steps` can stand for several steps. Its weight is the share of them that are raw.
_OF_RAW_STEPS = """
    CREATE TABLE raw_steps AS
    SELECT step, r.step AS row_step
    FROM (SELECT DISTINCT step FROM all_gaps) AS g
    ASOF JOIN (SELECT step, max(last_step) AS last_step FROM all_rows GROUP BY 1) AS r USING (step)
    WHERE g.step <= last_step;
    CREATE VIEW gaps AS FROM all_gaps SEMI JOIN raw_steps USING (step);
    CREATE VIEW events AS FROM all_events SEMI JOIN raw_steps USING (step);
    CREATE VIEW sampled_rows AS
    SELECT *, least(raw / step_count, 1) AS weight
    FROM all_rows
    JOIN (SELECT row_step AS step, count(*) AS raw FROM raw_steps GROUP BY 1) USING (step)"""
_OF_WINDOWS = """
    CREATE TABLE raw_steps (step BIGINT);
    CREATE VIEW gaps AS FROM all_gaps;
    CREATE VIEW events AS FROM all_events;
    CREATE VIEW sampled_rows AS SELECT *, 1 AS weight FROM all_rows"""


@dataclass
class Sample:
    """Late time is by phase, `stall` or `launch`, and waiting time by what was to start."""

    count: int = 0  # of steps or windows
    total_ns: int = 0  # the host's time in them
    part_ns: dict[str, int] = field(default_factory=dict)
    first_steps: int = 0  # those that begin a raw period, and so lack the gap before them
    lost_share: float = 0  # of the launches, that have no work
    graph_share: float = 0  # of the work, that CUDA graphs launched
    work_count: int = 0
    work_ns: int = 0
    late_ns: Counter[str] = field(default_factory=Counter)
    place_of: dict[str, str] = field(default_factory=dict)  # the path with the most of each
    waiting_ns: Counter[str] = field(default_factory=Counter)
    waiting_path: dict[str, str] = field(default_factory=dict)
    blocked_ns: int = 0  # in calls that waited for the GPU
    blocked_count: int = 0
    blocking_call: str = ""
    blocking_path: str = ""
    since_ns: int = 0


def take_sample(judged: Judged, process: Process, device: int | None, end_ns: int) -> Sample | None:
    """`end_ns` is when the judged steps' GPU work ended. Returns None if none of that is raw."""
    with judged.store.narrowed([process.id]):
        [(since_ns, is_cut)] = judged.store.rows(
            f"""SELECT min(start_ns), count(*) = {_MAX_WORK} FROM (
                    SELECT start_ns FROM _spans
                    WHERE _is_gpu_work(kind) AND start_ns BETWEEN {process.from_ns} AND {end_ns}
                    ORDER BY start_ns DESC LIMIT {_MAX_WORK})"""
        )
        if since_ns is None:
            return None
        sample = Sample(since_ns=since_ns if is_cut else process.from_ns)
        _fill(sample, judged, process, device, max(end_ns, process.until_ns))
    return sample if sample.total_ns else None


def _fill(
    sample: Sample, judged: Judged, process: Process, device: int | None, end_ns: int
) -> None:
    during = Selection(since_ns=sample.since_ns, until_ns=end_ns)
    arguments = ", ".join(map(literal, (None, None, None, None, sample.since_ns, end_ns)))
    rows = judged.store.sql(
        f"""SELECT step, coalesce(last_step, step) AS last_step, step_count, duration_ns,
                   {", ".join(f"{part}_ns" for part in PARTS)}
            FROM ({judged.rows})
            WHERE {is_of(process)} AND start_ns + duration_ns > {sample.since_ns}
              AND gpu_busy_ns IS NOT NULL"""
    ).to_arrow_table()
    gaps = judged.store.sql(
        f"""SELECT step, start_ns, duration_ns, waiting_ns, correlation_id, host_path, host_ns
            FROM _gap_parts({arguments})
            WHERE device IS NOT DISTINCT FROM {literal(device)}"""
    ).to_arrow_table()
    events = judged.store.sql(
        f"""SELECT kind, name, path, step, start_ns, duration_ns, correlation_id, thread_id,
                   kind = 'kernel' AND _communicates(name) AS communicates
            FROM _spans
            WHERE (kind = 'runtime' OR _is_gpu_work(kind)) AND {is_of(process)}
              AND {filters.in_time(during, "start_ns")}"""
    ).to_arrow_table()
    paths = [path for path in gaps["host_path"].unique().to_pylist() if path is not None]
    phases = pa.table([paths, list(map(_phase_of, paths))], schema=_PHASES_OF_PATHS)

    with limited_connection(may_spill=False)[0] as tables:
        for name, table in {"rows": rows, "gaps": gaps, "events": events, "phases": phases}.items():
            tables.register(f"all_{name}", table)
        tables.execute(_OF_RAW_STEPS if process.count else _OF_WINDOWS)
        _add_totals(sample, tables)
        _add_late_time(sample, tables)
        _add_waiting_time(sample, tables)
        _add_blocking_calls(sample, tables)


def _phase_of(path: str) -> list[str | None]:
    """The innermost phase of a path, and the path as far as the outermost range of that phase."""
    phase, place = None, path
    for name in _NAME.finditer(path):
        found = native.phase_named(name[0].replace("\0", ""))
        if found not in (None, phase):
            phase, place = found, path[: name.end()]
    return [phase, place]


def _add_totals(sample: Sample, tables: duckdb.DuckDBPyConnection) -> None:
    columns = ["greatest(step_count, 1)", *(f"{part}_ns" for part in ("duration", *PARTS))]
    sums = ", ".join(f"coalesce(sum({column} * weight), 0)::BIGINT" for column in columns)
    [(sample.count, sample.total_ns, *parts)] = tables.sql(
        f"SELECT {sums} FROM sampled_rows"
    ).fetchall()
    sample.part_ns = dict(zip(PARTS, parts, strict=True))
    [(sample.first_steps, sample.work_count, sample.work_ns, sample.graph_share)] = tables.sql(
        """SELECT
               (SELECT count(*) FROM raw_steps WHERE step - 1 NOT IN (SELECT step FROM raw_steps)),
               count(*), coalesce(sum(duration_ns), 0),
               count_if(correlation_id IN (
                   SELECT correlation_id FROM events WHERE contains(name, 'GraphLaunch')
               )) / greatest(count(*), 1)
           FROM events WHERE kind != 'runtime'"""
    ).fetchall()
    # The work of the last launches may come after the sample.
    [(sample.lost_share,)] = tables.sql(
        """WITH ran AS (
               SELECT correlation_id FROM all_events WHERE kind != 'runtime' AND correlation_id > 0
           )
           SELECT coalesce(avg((correlation_id NOT IN (FROM ran))::INTEGER), 0)
           FROM all_events
           WHERE kind = 'runtime' AND contains(name, 'LaunchKernel')
             AND correlation_id <= (SELECT max(correlation_id) FROM ran)"""
    ).fetchall()


def _add_late_time(sample: Sample, tables: duckdb.DuckDBPyConnection) -> None:
    by_place: dict[str, Counter[str]] = defaultdict(Counter)
    for kind, place, late_ns in tables.sql(
        f"""
        SELECT kind, if(kind = 'stall', host_path, found[2]), sum(host_ns) FROM (
            SELECT *, CASE
                WHEN found[1] NOT IN {WORK} THEN found[1]
                WHEN sum(host_ns) OVER (PARTITION BY start_ns, found[1])
                    > if(found[1] IS NULL, {LONG_GAP_NS}, {_LONG_GAP_IN_WORK_NS}) THEN 'stall'
                ELSE 'launch'
            END AS kind
            FROM gaps LEFT JOIN all_phases USING (host_path)
        )
        GROUP BY ALL ORDER BY ALL"""
    ).fetchall():
        sample.late_ns[kind] += late_ns
        if place:
            by_place[kind][place] += late_ns
    sample.place_of = {kind: places.most_common(1)[0][0] for kind, places in by_place.items()}


def _add_waiting_time(sample: Sample, tables: duckdb.DuckDBPyConnection) -> None:
    for kind, path, waiting_ns in tables.sql(
        f"""
        WITH waits AS (
            SELECT DISTINCT start_ns, waiting_ns, correlation_id FROM gaps WHERE waiting_ns > 0
        ), launches AS (
            SELECT
                correlation_id, max(path) AS path, bool_or(communicates) AS communicates,
                bool_or(kind = 'runtime' AND contains(name, 'GraphLaunch')) AS is_graph
            FROM events GROUP BY correlation_id
        )
        SELECT
            CASE WHEN waiting_ns <= {_START_NS} THEN 'start' WHEN is_graph THEN 'graph'
                 WHEN communicates THEN 'collective' ELSE 'other' END,
            coalesce(path, ''), sum(waiting_ns)
        FROM waits LEFT JOIN launches USING (correlation_id)
        GROUP BY ALL ORDER BY 3, 2"""
    ).fetchall():
        sample.waiting_ns[kind] += waiting_ns
        sample.waiting_path[kind] = path


def _add_blocking_calls(sample: Sample, tables: duckdb.DuckDBPyConnection) -> None:
    """A copy's call has waited for the GPU if it outlasted the copy by more than a call takes.

    A thread that launches nothing holds nothing up by waiting.
    """
    for name, path, count, blocked_ns in tables.sql(
        f"""
        WITH calls AS (
            SELECT name, coalesce(path, '') AS path, duration_ns - coalesce(copy_ns, 0) AS waited_ns
            FROM events LEFT JOIN (
                SELECT correlation_id, sum(duration_ns) AS copy_ns FROM events
                WHERE kind = 'memcpy' GROUP BY ALL
            ) USING (correlation_id)
            WHERE kind = 'runtime'
              AND regexp_matches(name, 'Synchronize|Memcpy|^(cuda|hip|cuMem)Free')
              AND thread_id IN (
                  SELECT thread_id FROM events WHERE kind = 'runtime' AND contains(name, 'Launch')
              )
        )
        SELECT name, path, count(*), sum(waited_ns) FROM calls
        WHERE waited_ns > if(contains(name, 'Synchronize'), 0, 5 * {_START_NS})
        GROUP BY ALL ORDER BY 4, 1, 2"""
    ).fetchall():
        sample.blocking_call, sample.blocking_path = name, path  # the costliest comes last
        sample.blocked_count += count
        sample.blocked_ns += blocked_ns
