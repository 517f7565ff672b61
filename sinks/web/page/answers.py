"""The page's answers that join several queries. They run in a reader's process."""

from collections.abc import Callable

from gputrail.schemas.models.reports import Basis, Selection
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports import diff
from gputrail.sinks.web.page import contents, nodes
from gputrail.sinks.web.page.gpu_time import gpu_time
from gputrail.sinks.web.page.memory import memory
from gputrail.sinks.web.page.scope import Json, Scope, TimeRange, with_display_names

_PICKERS = diff.Controls(
    per_process="“Per process”", choose_service="under “Service”", service="the service"
)


def over_time(store: Store, scope: Scope, query: Callable[..., Json], *arguments: object) -> Json:
    """Adds to a query's answer the time that it covers."""
    time_range = TimeRange.of(store, scope)
    return time_range.describe() | query(store, time_range, *arguments)


def overview(store: Store, time_range: TimeRange) -> Json:
    charts = {"gpu": gpu_time(store, time_range), "memory": memory(store, time_range)}
    around = nodes.running(store, time_range) | {
        "processes": contents.processes(store, time_range.scope)
    }
    return nodes.table(store, time_range) | charts | around


def slowest(store: Store, scope: Scope, kind: str, name: str) -> list[Json]:
    return nodes.slowest(store, TimeRange.of(store, scope), kind, name)


def compare(store: Store, a: str, b: str, service: str, per: Basis | None) -> Json:
    before, after = (diff.side_named(store, name, Selection(service or None)) for name in (a, b))
    found = diff.compare(store, before, after, per, _PICKERS)
    rows = with_display_names(diff.with_verdicts(found.nodes).to_arrow_table().to_pylist())
    return {"basis": found.basis, "summary": found.summary, "nodes": rows}
