"""How each process's GPU spent the judged steps, and what the host was doing while it was idle.

The totals come from the step records, so they are exact. Only the division of the idle time comes
from a sample of raw steps, which in a short run or an import is all of them.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from gputrail.schemas.models.reports import Selection
from gputrail.sinks.query import filters
from gputrail.sinks.reports.explain import late_time
from gputrail.sinks.reports.explain.findings import MIN_SHARE
from gputrail.sinks.reports.explain.gpu_sample import Sample, take_sample
from gputrail.sinks.reports.explain.judged import Judged, Process, is_of

# So many processes are sampled, the most idle first. The others share the last one's sample.
_MAX_SAMPLED = 8
# A GPU's time stands for the steps' if it covers this much of it. From the first of these shares
# on, what it leaves out is put down to the phases of the first and the last step.
_MIN_EDGE, _MIN_COVER = 0.1, 0.75

_FIGURES = {
    "busy_ns": "g.busy_ns",
    "comm_ns": "min_exposed_comm_ns",
    "copy_ns": "exposed_memcpy_ns",
    "graph_ns": "g.graph_ns",
    "late_ns": "idle_late_ns",
    "waiting_ns": "idle_waiting_ns",
    "unlaunched_ns": "idle_other_ns",
}


@dataclass(frozen=True)
class GpuTime:
    """These are the figures of the process's busiest device."""

    of_ns: int  # the time that shares are of
    busy_ns: int
    comm_ns: int  # this and the next had no compute beside them
    copy_ns: int
    graph_ns: int
    late_ns: int
    waiting_ns: int
    unlaunched_ns: int
    late_in: Counter[str]  # by phase, `stall`, `launch`, `synchronization`, `lost` and `unknown`
    sample: Sample
    during: Selection  # the time of the sample, for the queries that findings give

    @property
    def place_of(self) -> dict[str, str]:
        return self.sample.place_of

    def late_ranges_sql(self, process: Process) -> str:
        return (
            "select path, late_ns, gap_count, longest_ns from "
            f"{filters.view_where('gpu_late_ranges', self.during)} where {is_of(process)} "
            "order by late_ns desc limit 20"
        )


def gpu_times(judged: Judged) -> dict[str, GpuTime]:
    """The GPU's time of each process in which it was traced for most of the judged time."""
    traced = {p.id: p for p in judged.processes if p.traced_ns * 2 >= p.total_ns}
    if not traced:
        return {}
    times, sample, sampled = {}, None, 0
    for row in judged.fetch(_totals(judged)):
        if (process := traced.get(row.pop("process"))) is None:
            continue
        device, end_ns = row.pop("device"), row.pop("end_ns")
        # The first gap may have begun in the warm-up.
        row["late_ns"] -= min(max(process.from_ns - row.pop("begin_ns"), 0), row["late_ns"])
        idle_ns = row["late_ns"] + row["waiting_ns"]
        if idle_ns < MIN_SHARE * (idle_ns + row["busy_ns"]):
            sample = None
        elif sampled < _MAX_SAMPLED:
            sample, sampled = take_sample(judged, process, device, end_ns), sampled + 1
        times[process.id] = _gpu_time(judged, process, row, sample)
    return times


def _totals(judged: Judged) -> str:
    """A process with no step records has only raw spans, which know their step and no record."""
    figures = ", ".join(f"_amount({column}) AS {name}" for name, column in _FIGURES.items())
    work = "FROM _steps SEMI JOIN traced USING (process, start_ns) WHERE first_ns IS NOT NULL"
    if not all(process.has_records for process in judged.processes):
        work += """ UNION ALL BY NAME
            SELECT *, first_ns AS start_ns, first_ns + span_ns AS last_ns
            FROM _raw_gpu_totals(true, '_unrecorded', NULL, NULL, NULL, NULL, NULL, NULL)
            SEMI JOIN traced USING (process, step)"""
    return f"""
        WITH traced AS (FROM ({judged.rows}) WHERE gpu_busy_ns IS NOT NULL), _unrecorded AS (
            SELECT DISTINCT process FROM traced ANTI JOIN _processes_with_records() USING (process)
        ), records AS (
            SELECT
                process, device, min(g.first_ns) AS first_ns, max(last_ns) AS last_ns, {figures},
                coalesce(arg_min_null(g.lead_in_ns, (g.first_ns, g.lead_in_ns)), 0) AS lead_in_ns
            FROM ({work}) AS g GROUP BY process, device, start_ns
        )
        FROM (
            SELECT
                process, device, min(first_ns - r.lead_in_ns) AS begin_ns, max(last_ns) AS end_ns,
                sum(COLUMNS(* EXCLUDE (process, device, first_ns, last_ns)))
            FROM records AS r GROUP BY process, device
        )
        QUALIFY row_number() OVER (PARTITION BY process ORDER BY busy_ns DESC, device) = 1
        ORDER BY late_ns + waiting_ns DESC, process"""


def _gpu_time(
    judged: Judged, process: Process, row: dict[str, Any], sample: Sample | None
) -> GpuTime:
    lead_in_ns = row.pop("lead_in_ns")
    if sample is None:
        late_in = late_time.least(row["late_ns"], process)
    else:
        late_in = late_time.divide(row["late_ns"], lead_in_ns, process, sample)

    of_ns = row["busy_ns"] + row["late_ns"] + row["waiting_ns"] + row["unlaunched_ns"]
    uncovered_ns = process.traced_ns - of_ns
    if process.count and uncovered_ns >= _MIN_EDGE * process.traced_ns:
        edges = late_time.at_edges(uncovered_ns, process, late_in)
        if of_ns + edges.total() < _MIN_COVER * process.traced_ns:
            edges["unknown"] = uncovered_ns - edges.total()
        late_in += edges
        row["late_ns"] += edges.total()
        of_ns += edges.total()

    if process.wait_ns:  # The GPU is also idle while its host waits for other ranks.
        late_in["stall"] -= min(process.wait_ns, late_in["stall"])
        for phase in ("data", "checkpoint", "evaluation"):
            late_in[phase] = min(late_in[phase], process.part_ns[phase])

    sample = sample or Sample(since_ns=process.from_ns)
    during = replace(judged.selection, since_ns=None if process.is_import else sample.since_ns)
    return GpuTime(of_ns=of_ns, late_in=late_in, sample=sample, during=during, **row)
