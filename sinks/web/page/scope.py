"""What the pickers chose, and the rows that answer for it.

Instants go to the page as text, or as offsets from one, as JavaScript's numbers cannot hold them.
"""

from dataclasses import dataclass, replace
from typing import Any

from duckdb import DuckDBPyRelation

from gputrail.schemas.models.reports import Selection
from gputrail.schemas.store.tables import (
    BUCKETS_PER_DOUBLING,
    COARSE_WINDOW_NS,
    WINDOW_NS,
    ZERO_BUCKET,
)
from gputrail.sinks.query import filters
from gputrail.sinks.query.store import Store

Json = dict[str, Any]

# A stretch of a few windows would be a chart of a few points, so it is read from raw spans. That
# costs no more in a large store than in a small one.
CLOSE_UP_NS = 20 * WINDOW_NS
CLOSE_UP_EXECUTIONS = 1_000_000

_STEPS_NS = [
    seconds * 10**9 for seconds in (10, 20, 30, 60, 120, 300, 600, 900, 1800, 3600, 10800, 21600)
]
_DAY_NS = 86_400 * 10**9


def window_of(time_ns: int, length_ns: int = WINDOW_NS) -> int:
    return time_ns - time_ns % length_ns


def records_of(rows: DuckDBPyRelation) -> list[Json]:
    return [dict(zip(rows.columns, row, strict=True)) for row in rows.fetchall()]


@dataclass(frozen=True)
class Scope:
    """A label of None is any. An empty one stands for data that has none."""

    service: str | None
    version: str | None
    since_ns: int
    until_ns: int
    process: str | None = None
    window_ns: int = WINDOW_NS  # the length of its longest window, once a Stretch has looked
    run: str | None = None  # the routes narrow the store to it, so no query names it

    @property
    def labelled(self) -> str:
        return filters.has_labels(service=self.service, version=self.version, process=self.process)

    def where(self, time: str) -> str:
        return f"{self.labelled} AND {filters.in_time(self.selection(), time)}"

    def sql(self, store: Store, query: str, **more: Any) -> DuckDBPyRelation:
        return store.sql(query, more or None)

    def ask(self, store: Store, query: str, **more: Any) -> list[Any]:
        return self.sql(store, query, **more).fetchall()

    def records(self, store: Store, query: str, **more: Any) -> list[Json]:
        return records_of(self.sql(store, query, **more))

    def whole_windows(self) -> "Scope":
        until_ns = window_of(self.until_ns - 1, self.window_ns) + self.window_ns
        return replace(self, since_ns=window_of(self.since_ns, self.window_ns), until_ns=until_ns)

    def with_its_windows(self, store: Store) -> "Scope":
        """If any of its time is kept by the hour, all of it goes by the hour."""
        hours = replace(self, window_ns=COARSE_WINDOW_NS)
        coarse = f"window_length_ns IS NOT NULL AND {hours.whole_windows().where('window_ns')}"
        either = (f"SELECT 1 FROM {rows} WHERE {coarse}" for rows in ("_rollups", "_levels"))
        return hours if self.ask(store, " UNION ALL ".join(either) + " LIMIT 1") else self

    def selection(self) -> Selection:
        return Selection(self.service, self.version, since_ns=self.since_ns, until_ns=self.until_ns)

    def overlapping(self, store: Store) -> str:
        """A condition for the spans that ran in this time, whenever they began.

        Only start times let a query skip files, so the rollups and the ledger say which earlier
        stretch holds spans that reach this far.
        """
        recent_ns = window_of(self.since_ns) - WINDOW_NS
        [(first_ns, last_ns)] = self.ask(
            store,
            f"""
            SELECT min(from_ns), max(to_ns) FROM (
                SELECT window_ns AS from_ns, window_ns + _length(window_length_ns) AS to_ns
                FROM _rollups
                WHERE {self.labelled} AND window_ns < {recent_ns} AND max_time_ns > {WINDOW_NS}
                  AND max_time_ns > {self.since_ns} - _length(window_length_ns) - window_ns
                UNION ALL
                SELECT first_ns, {recent_ns} FROM _batches
                WHERE {self.labelled} AND unfinished_count > 0
                  AND first_ns < {recent_ns} AND last_ns >= {self.since_ns}
            )
            """,
        )
        began = f"start_ns >= {recent_ns}"
        if first_ns is not None:
            began = f"start_ns >= {first_ns} AND ({began} OR start_ns < {last_ns})"
        return f"""
            {self.labelled} AND {began} AND start_ns < {self.until_ns}
            AND (start_ns >= {self.since_ns} OR duration_ns > {self.since_ns} - start_ns)
        """


@dataclass(frozen=True)
class Steps:
    """A chart's time axis. The first and last step may be cut short."""

    origin_ns: int
    step_ns: int
    edges: list[int]

    def __len__(self) -> int:
        return len(self.edges) - 1

    def index(self, time: str) -> str:
        number = f"({time} - {self.origin_ns}) // {self.step_ns}"
        return f"greatest(0, least({number}, {len(self) - 1}))"

    def offsets(self) -> list[int]:
        return [edge - self.edges[0] for edge in self.edges]


@dataclass(frozen=True)
class Stretch:
    """A scope as it can be answered: exactly if it is a close-up, and else in whole windows."""

    scope: Scope
    is_close_up: bool
    lives: dict[str, tuple[int, int]]  # each process's first and last sign of life

    @classmethod
    def of(cls, store: Store, asked: Scope) -> "Stretch":
        asked = asked.with_its_windows(store)
        is_close_up = _fits_close_up(store, asked)
        scope = asked if is_close_up else asked.whole_windows()
        lives = scope.ask(
            store,
            f"""
            SELECT process, min(first_ns), max(last_ns) FROM _batches WHERE {scope.labelled}
            GROUP BY process
            HAVING max(last_ns) >= {scope.since_ns} AND min(first_ns) < {scope.until_ns}
            """,
        )
        return cls(scope, is_close_up, {process: (first, last) for process, first, last in lives})

    @property
    def shown(self) -> tuple[int, int]:
        """Whole windows reach past the data's ends, where a rate would seem to fall."""
        since_ns, until_ns = self.scope.since_ns, self.scope.until_ns
        if self.is_close_up or not self.lives:
            return since_ns, until_ns
        firsts, lasts = zip(*self.lives.values(), strict=True)
        return max(since_ns, min(firsts)), min(until_ns, max(lasts) + 1)

    @property
    def rows(self) -> str:
        """A subquery with the rollups' columns, and `time_ns`."""
        if not self.is_close_up:
            chosen = self.scope.where("window_ns")
            return f"(SELECT *, window_ns AS time_ns FROM _rollups WHERE {chosen})"
        return f"""(
            SELECT
                process, device, kind, name, short_name, path, start_ns AS time_ns,
                1::BIGINT AS execution_count, if(status = 'error', 1, 0) AS error_count,
                duration_ns AS total_time_ns, duration_ns AS min_time_ns,
                duration_ns AS max_time_ns, self_ns AS self_time_ns,
                if(_is_transfer(kind), 0, coalesce(bytes, 0)) AS memory_allocated,
                [{{
                    'bucket': if(
                        duration_ns > 0,
                        ceil(log2(greatest(duration_ns, 1)) * {BUCKETS_PER_DOUBLING}),
                        {ZERO_BUCKET}
                    )::SMALLINT,
                    'count': 1::BIGINT
                }}] AS histogram
            FROM _spans WHERE {_executions(self.scope)}
        )"""

    def steps(self, most: int = 120) -> Steps:
        since_ns, until_ns = self.shown
        step_ns = -((since_ns - until_ns) // most)
        origin_ns = since_ns
        if not self.is_close_up:
            step_ns = max(step_ns, self.scope.window_ns)
            days_ns = -(-step_ns // _DAY_NS) * _DAY_NS
            step_ns = next((step for step in _STEPS_NS if step >= step_ns), days_ns)
            origin_ns -= since_ns % step_ns
        inner = list(range(origin_ns + step_ns, until_ns, step_ns))
        # A sliver at either end would have a wild rate, so it joins its neighbour.
        if inner and until_ns - inner[-1] < step_ns / 4:
            inner.pop()
        if inner and inner[0] - since_ns < step_ns / 4:
            origin_ns = inner.pop(0)
        return Steps(origin_ns, step_ns, [since_ns, *inner, until_ns])

    def describe(self) -> Json:
        since_ns, until_ns = self.shown
        time = {"since": str(since_ns), "until": str(until_ns), "close_up": self.is_close_up}
        return time | {"hourly": self.scope.window_ns > WINDOW_NS}


def _executions(scope: Scope) -> str:
    return f"{scope.where('start_ns')} AND duration_ns IS NOT NULL AND NOT unfinished"


def _fits_close_up(store: Store, scope: Scope) -> bool:
    if scope.until_ns - scope.since_ns > CLOSE_UP_NS:
        return False
    whole = scope.whole_windows()
    total = (
        f"SELECT coalesce(sum(execution_count), 0) FROM _rollups WHERE {whole.where('window_ns')}"
    )
    if whole.ask(store, total)[0][0] > CLOSE_UP_EXECUTIONS:
        return False
    # The rollups are the exact totals. Raw spans stand in for them only if all are there.
    check = f"SELECT count(*) = ({total}) FROM _spans WHERE {_executions(whole)}"
    return bool(whole.ask(store, check)[0][0])
