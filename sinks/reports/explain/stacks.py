"""Where the stepping thread was, from the samples in `step_stacks`."""

from collections import defaultdict
from dataclasses import dataclass

from gputrail.sinks.query import filters
from gputrail.sinks.reports.explain.judged import WORK, Judged, Process, is_of

# Late samples speak for a time if they cover this share of it.
_MIN_SAMPLED = 0.1


@dataclass(frozen=True)
class Place:
    """A function of the program's, or one line of its loop, with the samples that fell in it."""

    location: str  # its most sampled line
    innermost: str  # the frame that was then running most often
    stack: list[str]  # that line's most sampled stack
    samples: int
    time_ns: int
    share: float  # of the time that was sampled in that phase
    is_tensor_work: bool
    is_exchange: bool  # whether it is mostly a wait for another process

    @property
    def function(self) -> str:
        return self.location.partition(" (")[0]

    @property
    def short_location(self) -> str:
        """The file's name and the line, as in "train.py:31"."""
        return self.location.rpartition(" (")[2].rpartition("/")[2].removesuffix(")")


class Stacks:
    def __init__(self, judged: Judged) -> None:
        self._judged = judged
        self._places: dict[tuple[str, str | None, bool], list[Place]] | None = None

    def busiest(self, process: Process, phase: str | None, is_late: bool) -> list[Place]:
        """The places in a phase, or outside all, with the most time first."""
        if self._places is None:
            self._places = defaultdict(list)
            for row in self._judged.fetch(self._query()):
                key = row.pop("process"), row.pop("phase"), row.pop("is_late")
                self._places[key].append(Place(**row))
        return self._places[process.id, phase, is_late]

    def holder(self, process: Process, phase: str | None, late_ns: int) -> Place | None:
        """The place that holds most of this much extra time in a phase, if the samples show one.

        A step is overdue only after a while, so the late samples can miss what made it late.
        """
        late = self.busiest(process, phase, is_late=True)
        if late and late[0].time_ns >= _MIN_SAMPLED * late_ns:
            return late[0]
        return next(iter(self.busiest(process, phase, is_late=False)), None)

    def sql(self, process: Process, phase: str | None) -> str:
        return (
            "select location, stack[-1] as innermost, sum(time_ns) as time_ns, "
            f"count(distinct step) as steps from step_stacks where {is_of(process)} "
            f"and phase {f'= {phase!r}' if phase else 'is null'} "
            f"and start_ns between {process.from_ns} and {process.until_ns} "
            "group by all order by time_ns desc limit 20"
        )

    def _query(self) -> str:
        # The function that calls the model, or `trainer.train()`, is around everything. So a sample
        # with no other function of the program's below that one goes by its innermost frame.
        judged = self._judged
        # Where the waits for other ranks are measured, they are in no part's time.
        waiting = ", ".join(filters.literal(p.id) for p in judged.processes if p.wait_ns)
        return rf"""
            WITH sampled AS MATERIALIZED (
                SELECT *, regexp_replace(location, ':\d+\)$', '') AS owner
                FROM {filters.view_where("step_stacks", judged.selection)}
                JOIN {judged.times} USING (process)
                WHERE start_ns >= from_ns AND start_ns < until_ns
            ), by_stack AS (
                SELECT
                    process, phase, is_late, location, stack,
                    if(owner IN (SELECT owner FROM sampled WHERE phase IN {WORK[1:]}),
                       location || stack[-1], owner) AS place,
                    regexp_matches(file, '/torch/(distributed/|cuda/nccl)|/multiprocessing/')
                        AS is_exchange,
                    contains(file, '/torch/') AND NOT contains(file, '/utils/tensorboard/')
                        OR len(list_filter(functions, lambda name: name LIKE '%.forward')) > 0
                        AS is_tensor_work,
                    sum(samples) AS samples, sum(time_ns) AS time_ns
                FROM sampled GROUP BY ALL
            )
            SELECT
                process, phase, is_late,
                arg_max(location, (b.time_ns, stack)) AS location,
                arg_max(stack[-1], (b.time_ns, stack)) AS innermost,
                arg_max(stack, (b.time_ns, stack)) AS stack,
                sum(samples) AS samples, sum(b.time_ns) AS time_ns,
                sum(b.time_ns) / greatest(sum(sum(b.time_ns)) OVER alike, 1) AS share,
                sum(if(b.is_tensor_work, b.time_ns, 0)) * 2 > sum(b.time_ns) AS is_tensor_work,
                sum(if(b.is_exchange, b.time_ns, 0)) * 2 > sum(b.time_ns) AS is_exchange
            FROM by_stack AS b
            WHERE NOT (b.is_exchange AND phase IS NULL
                       AND list_contains([{waiting}]::VARCHAR[], process))
            GROUP BY process, phase, is_late, place
            WINDOW alike AS (PARTITION BY process, phase, is_late)
            QUALIFY row_number() OVER (alike ORDER BY sum(b.time_ns) DESC, place) <= 5
            ORDER BY time_ns DESC, place"""
