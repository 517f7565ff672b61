"""Folded stacks, as flamegraph.pl, inferno and speedscope read them."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from gputrail.schemas.models.exports import Extent, Measure
from gputrail.sinks.exports.sampled_stacks import SAMPLED, sampled_stacks
from gputrail.sinks.exports.spans import nothing_matches
from gputrail.sinks.exports.stacks import stacks
from gputrail.sinks.query.store import Store

_SOURCES = {
    Measure.GPU_TIME: "GPU work",
    Measure.GPU_COUNT: "GPU work",
    Measure.ALLOCATED: "registered allocation",
    Measure.SAMPLES: "capture's sample of a running thread",
    Measure.WAITING_SAMPLES: "capture's sample of a waiting thread",
}
_BREAKS = re.compile(r"[\s\x00-\x1f]+")
# A last word that is a number would be read as a second count, and a first # as a comment.
_MISREAD_SPACE = re.compile(r" (?=[\d.]+$)|(?<=^#) ")


@lru_cache(maxsize=4096)
def _frame(name: str) -> str:
    return _MISREAD_SPACE.sub("_", _BREAKS.sub(" ", name).strip()).replace(";", ":") or "(unnamed)"


def folded(store: Store, extent: Extent, measure: Measure) -> Iterator[bytes]:
    totals: Counter[str] = Counter()
    found = (
        sampled_stacks(store, extent) if measure in SAMPLED else stacks(store, extent, [measure])
    )
    for stack in found:
        totals[";".join(map(_frame, stack.frames))] += stack.values[measure]
    totals = +totals  # without the zeros
    if not totals:
        is_raw = extent.steps is not None and measure not in (*SAMPLED, Measure.ALLOCATED)
        raise nothing_matches(store, _SOURCES.get(measure, "range"), extent, is_raw=is_raw)
    for frames, total in sorted(totals.items()):
        yield f"{frames} {total}\n".encode()
