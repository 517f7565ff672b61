"""The `runs` report, and the run that a user means."""

from gputrail.schemas.errors import QueryError
from gputrail.sinks.store import Store

_MAX_LISTED = 5


def find_run(store: Store, typed: str) -> str:
    """The id of the run that is `typed`, or else of the only one that begins with it."""
    if not typed:
        raise QueryError("--run needs a run's id, or its first characters. See: gputrail runs")
    text = typed.encode(errors="replace").decode()
    query = "SELECT DISTINCT run FROM _run_members WHERE starts_with(run, ?) ORDER BY run"
    found: list[str] = [run for (run,) in store.sql(query, [text]).fetchall()]
    if not found:
        raise QueryError(f"no run's id begins with {text!r}. To list them: gputrail runs")
    if len(found) > 1 and text not in found:
        listed = ", ".join(map(repr, found[:_MAX_LISTED]))
        raise QueryError(
            f"{len(found):,} runs' ids begin with {text!r}, such as {listed}. Give more of the id."
        )
    return found[0]


def processes_of(store: Store, run: str) -> list[str]:
    """All that the ledger has for a run. Unlike the view `processes`, this includes the record
    that `gputrail run` keeps of the job, so a run stays in `runs` until these are all gone."""
    rows = store.sql("SELECT process FROM _run_members WHERE run = ?", [run]).fetchall()
    return [process for (process,) in rows]
