"""`diff --fail-over`: whether the changes that are clear add up to a regression."""

from collections import defaultdict
from dataclasses import dataclass, fields

from gputrail.schemas.errors import QueryError, Regression
from gputrail.schemas.reports import Basis
from gputrail.sinks.diff import Comparison

_GPU_WORK = "GPU work"
_GPU_KINDS = ("kernel", "memcpy", "memset")
_ENOUGH_CALLS = 10


@dataclass(frozen=True)
class _Node:
    kind: str
    name: str
    short_name: str | None
    a_count: int
    b_count: int
    a_calls: float
    b_calls: float
    a_steady_self_ns: int
    b_steady_self_ns: int
    speed_evidence: str
    calls_evidence: str

    @property
    def comparable(self) -> bool:
        return min(self.a_count, self.b_count) >= _ENOUGH_CALLS

    def clearly_added_ns(self, length: float) -> float:
        as_fast_ns = self.b_steady_self_ns
        if self.a_count:
            as_fast_ns = round(self.a_steady_self_ns * self.b_calls / self.a_calls)
        from_speed_ns = self.b_steady_self_ns - as_fast_ns
        from_calls_ns = as_fast_ns - self.a_steady_self_ns * length
        return from_speed_ns * (self.speed_evidence == "clear") + from_calls_ns * (
            self.calls_evidence == "clear"
        )


def check(comparison: Comparison, limit_percent: float) -> str:
    """Raises Regression, or QueryError if it cannot tell. Otherwise it says why B passes."""
    rows = comparison.nodes.project(", ".join(field.name for field in fields(_Node))).fetchall()
    nodes = [_Node(*row) for row in rows]
    groups = defaultdict(list)
    for node in nodes:
        groups[_GPU_WORK if node.kind in _GPU_KINDS else f"{node.kind} time"].append(node)
    length = 1.0 if comparison.basis is Basis.STEP else _relative_length(nodes)
    wholes = {name: sum(n.a_steady_self_ns for n in own) * length for name, own in groups.items()}

    doubts = []
    for name, own in groups.items():
        whole_ns = wholes[name] if name == _GPU_WORK else max(wholes.values())
        if not whole_ns or not any(node.a_count for node in own):
            continue
        grown = 100 * (sum(node.b_steady_self_ns for node in own) - wholes[name]) / whole_ns
        # Time that only moved, as into a new range around old work, is clear but adds nothing.
        clear = min(grown, 100 * sum(node.clearly_added_ns(length) for node in own) / whole_ns)
        if clear > limit_percent:
            worst = max(own, key=lambda node: node.clearly_added_ns(length))
            raise Regression(
                f"regression: clear changes add {clear:.1f}% to {name}, over the limit of "
                f"{limit_percent:g}%. The largest is in {worst.short_name or worst.name!r}."
            )
        if grown > limit_percent:
            doubts.append(f" In all, {name} grew by {grown:.1f}%, but the evidence is not clear.")

    for name in (_GPU_WORK, "range time"):
        own = groups.get(name, [])
        if any(node.a_count for node in own) != any(node.b_count for node in own):
            raise QueryError(
                f"--fail-over cannot tell: only one side has {name}. Record both alike (see "
                "`processes.sources_off`), or choose what to compare with --kind."
            )
    if min(max(n.a_count for n in nodes), max(n.b_count for n in nodes)) < _ENOUGH_CALLS:
        raise QueryError(
            f"--fail-over cannot tell: a side has no node with {_ENOUGH_CALLS} calls. "
            "Record a longer run."
        )
    if abs(length - 1) > 0.05:
        doubts.append(
            f" Every large node has {'at least' if length > 1 else 'at most'} {length:.2f} times "
            "the calls, which is taken as the length of the run; steps would tell."
        )
    return f"clear changes add no more than {limit_percent:g}%." + "".join(doubts)


def _relative_length(nodes: list[_Node]) -> float:
    """How many times as much work B did: the change in calls that all the large nodes share."""
    comparable = [node for node in nodes if node.comparable]
    largest_ns = max((node.a_steady_self_ns for node in comparable), default=0)
    ratios = [n.b_calls / n.a_calls for n in comparable if n.a_steady_self_ns >= largest_ns / 100]
    return max(min(ratios), min(1.0, max(ratios))) if ratios else 1.0
