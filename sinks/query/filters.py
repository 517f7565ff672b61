"""Turns a Selection into SQL. Every view, report, export and page filters by these rules.

A label that is None selects any row. An empty label selects the rows that have none.

Values go into the SQL as literals. DuckDB then skips the row groups that cannot match, and streams
the result, which it does not do for a query with parameters.
"""

from gputrail.schemas.models.reports import Selection

# The views' own SQL filters with these. For constants, DuckDB reduces them to plain comparisons.
FILTER_MACROS = """
    CREATE MACRO _is(label, wanted) AS CASE
        WHEN wanted IS NULL THEN true
        WHEN wanted::VARCHAR = '' THEN coalesce(label::VARCHAR, '') = ''
        ELSE label = wanted
    END;
    CREATE MACRO _in_time(first_ns, last_ns, since_ns, until_ns) AS
        (since_ns IS NULL OR last_ns >= since_ns) AND (until_ns IS NULL OR first_ns < until_ns);
"""

# The arguments of the views' `_where` macros, in their order.
_ARGUMENTS = ("service", "version", "host", "rank", "since_ns", "until_ns")


def literal(value: str | int | None) -> str:
    """Write a value as SQL. A character that UTF-8 cannot hold becomes a question mark."""
    if value is None:
        return "NULL"
    if isinstance(value, int):
        return f"{value:d}"
    quoted = "'" + value.encode(errors="replace").decode().replace("'", "''") + "'"
    return "(" + quoted.replace("\0", "' || chr(0) || '") + ")" if "\0" in value else quoted


def all_of(*conditions: str) -> str:
    return " AND ".join(conditions) or "true"


def has_labels(**labels: str | int | None) -> str:
    """A condition for the rows whose columns of these names have these values."""
    given = {name: value for name, value in labels.items() if value is not None}
    return all_of(*(f"_is({name}, {literal(value)})" for name, value in given.items()))


def labelled(selection: Selection) -> str:
    """A condition for the rows with the selection's service, version, host and rank."""
    return has_labels(
        service=selection.service,
        version=selection.version,
        host=selection.host,
        rank=selection.rank,
    )


def in_time(selection: Selection, first_ns: str, last_ns: str | None = None) -> str:
    """A condition for the rows whose instant, or whose first to last moment, is selected."""
    times = f"{literal(selection.since_ns)}, {literal(selection.until_ns)}"
    return f"_in_time({first_ns}, {last_ns or first_ns}, {times})"


def may_be_in_time(selection: Selection, first_ns: str, last_ns: str) -> str:
    """The same as in_time(), except that a time that is not known excludes no row."""
    return f"coalesce({in_time(selection, first_ns, last_ns)}, true)"


def in_windows(
    selection: Selection, window_ns: str = "window_ns", length_ns: str = "window_length_ns"
) -> str:
    """A condition for the rows whose rollup window overlaps the selected time."""
    times = f"{literal(selection.since_ns)}, {literal(selection.until_ns)}"
    return f"_in_windows({window_ns}, {length_ns}, {times})"


def call(macro: str, **arguments: str | int | None) -> str:
    """A call of a table macro. An argument that is None keeps its default."""
    given = (f"{name} := {literal(v)}" for name, v in arguments.items() if v is not None)
    return f"{macro}({', '.join(given)})"


def view_where(view: str, selection: Selection, **more: int) -> str:
    """A view's selected rows, from the `_where` macro that filters before it computes."""
    return call(f"{view}_where", **{name: getattr(selection, name) for name in _ARGUMENTS}, **more)


def arguments(selection: Selection) -> str:
    """The selection as the arguments of a macro that takes them by position."""
    return ", ".join(literal(getattr(selection, name)) for name in _ARGUMENTS)


def selected_nodes(selection: Selection) -> str:
    """The selected rows of `node_stats`, whose macro takes only what is not among its columns."""
    nodes = call("node_stats_where", **{name: getattr(selection, name) for name in _ARGUMENTS[2:]})
    labels = has_labels(service=selection.service, version=selection.version, kind=selection.kind)
    return f"(FROM {nodes} WHERE {labels})"


def node_rollups(selection: Selection) -> str:
    """The selected rollups, added up over their paths and over as much time as it allows."""
    times = f"{literal(selection.since_ns)}, {literal(selection.until_ns)}"
    rows = f"_node_rollups({times})" if selection.has_times else "_node_hours"
    return f"(FROM {rows} WHERE {labelled(selection)} AND {in_windows(selection)})"


def selected_processes(selection: Selection) -> str:
    """A table of the processes that have had the labels, and were alive in the selected time."""
    return f"_processes_where({arguments(selection)})"
