"""Runs gputrail's own queries, for the page and Jaeger. Those that a user wrote go to sql/."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module

from gputrail.schemas.models.reports import KernelRules
from gputrail.schemas.store.locations import Location
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.runs import only_run
from gputrail.sinks.web.children import Answer, Children, Limits, serve

# These are loaded first, so that their memory is not charged to a query.
_PRELOADED = ("pyarrow.compute", "gputrail.sinks.web.page.answers")


@dataclass(frozen=True)
class Readers:
    children: Children
    folder: Location
    rules: KernelRules

    def ask(
        self, query: Callable[..., object], *arguments: object, run: str | None = None
    ) -> bytes:
        """Returns `query(store, *arguments)` as JSON. All are pickled, so it can be no lambda."""
        return self.children.run((self.folder, self.rules, run, query, arguments)).body


_Job = tuple[Location, KernelRules, str | None, Callable[..., object], tuple[object, ...]]


@cache
def _store(folder: Location, rules: KernelRules, memory_bytes: int) -> Store:
    return Store(folder, rules=rules, memory_bytes=memory_bytes)


def _answer(job: _Job, limits: Limits) -> Answer:
    folder, rules, run, query, arguments = job
    store = _store(folder, rules, limits.duckdb_bytes)
    with only_run(store, run):
        found = query(store, *arguments)
    text = json.dumps(found, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return Answer(text.encode())


if __name__ == "__main__":
    for module in _PRELOADED:
        import_module(module)
    serve(_answer)
