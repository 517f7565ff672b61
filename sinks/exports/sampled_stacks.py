"""The samples of captures, as the stacks of a flame graph."""

from gputrail.schemas.models.exports import Extent, Measure
from gputrail.sinks.exports import spans
from gputrail.sinks.exports.stacks import LABELS, Stack, labelled
from gputrail.sinks.query.store import Store

SAMPLED = (Measure.SAMPLES, Measure.WAITING_SAMPLES)


def _frame(function: str | None, file: str | None) -> str:
    name = function or "(unnamed)"
    return f"{name} ({'/'.join(file.split('/')[-2:])})" if file else name


def sampled_stacks(store: Store, extent: Extent) -> list[Stack]:
    """The sampled stacks, each with its thread's name as its first frame."""
    keys = ", ".join([*LABELS, "thread_name", "functions", "files"])
    rows = store.rows(
        f"""
        SELECT {keys},
               sum(if(state = 'waiting', 0, samples)), sum(if(state = 'waiting', samples, 0))
        FROM stack_samples
        WHERE samples > 0 AND len(functions) = len(files) AND {spans.condition(extent, "time_ns")}
        GROUP BY {keys} ORDER BY {keys}
        """
    )
    has_several_versions = len({row[:2] for row in rows}) > 1
    return [
        labelled(
            given,
            [thread, *map(_frame, functions, files)],
            dict(zip(SAMPLED, (running, waiting), strict=True)),
            has_several_versions,
        )
        for *given, thread, functions, files, running, waiting in rows
    ]
