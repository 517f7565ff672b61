"""The reference page of the views, made from the comments in their SQL."""

import re

from gputrail.schemas.store.losses import Loss
from gputrail.sinks.query import database
from gputrail.sinks.query.views import MACROS, VIEWS, view_sql

_HEAD = """\
# SQL views

<!-- Made from sinks/query/views/*.sql by `make generate`. Edit those files, not this one. -->

Query these with `gputrail sql` or `open_store().sql()`, in DuckDB's SQL. Times are nanoseconds,
since the Unix epoch for instants; `make_timestamp_ns(start_ns)` gives a timestamp in UTC. What is
not known is NULL, never 0. A total that would pass 2^63 is NULL too. Names that start with `_` are
not public.
"""

_COMMENT = r"(?:^ *--.*\n)+"
_COLUMN = re.compile(rf"({_COMMENT}) {{4}}(?! )(?:.* AS )?(\w+),?$", re.MULTILINE)


def _prose(comment: str) -> str:
    return " ".join(line.strip().removeprefix("--").strip() for line in comment.splitlines())


def reference_page() -> str:
    """A column with no comment means what the first column of that name does."""
    connection = database.connect({})
    database.Reports(connection).define_all()
    first_meanings: dict[str, str] = {}
    page = [_HEAD]
    for view in (*VIEWS, *MACROS):
        sql = view_sql(view)
        introduction = re.match(_COMMENT, sql, re.MULTILINE)
        own = {name: _prose(comment) for comment, name in _COLUMN.findall(sql)}
        first_meanings = own | first_meanings
        if view == "node_stats":  # its figures are what later views mean, not the spans' own
            first_meanings |= own
        page += [f"## {view}\n", _prose(introduction[0] if introduction else "") + "\n"]
        page += ["| Column | Type | Meaning |", "|---|---|---|"]
        source = f"{view}()" if view in MACROS else view
        for name, type_, *_ in connection.sql(f"DESCRIBE FROM {source}").fetchall():
            page.append(f"| `{name}` | {type_} | {own.get(name) or first_meanings[name]} |")
        page.append("")
    page += ["## Loss reasons\n", "| Stage | Reason | Description |", "|---|---|---|"]
    page += [f"| {loss.stage} | `{loss.reason}` | {loss.description} |" for loss in Loss]
    return "\n".join(page) + "\n"
