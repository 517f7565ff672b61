"""A Selection in SQL: the parameters of a query, and the conditions that take them."""

from gputrail.schemas.models.reports import Selection

# An empty label chooses the rows that have none.
LABELLED = """
    ($service IS NULL OR coalesce(service, '') = $service)
    AND ($version IS NULL OR coalesce(version, '') = $version)
    AND ($host IS NULL OR host = $host) AND ($rank IS NULL OR rank = $rank)
"""

# For rows with a start_ns and an end_ns. An end that is not known excludes nothing.
REACHES_IN = """
    coalesce(end_ns >= $since_ns::BIGINT, true) AND coalesce(start_ns < $until_ns::BIGINT, true)
"""

CHOSEN_PROCESSES = """_processes_where(
    $service::VARCHAR, $version::VARCHAR, $host::VARCHAR, $rank::BIGINT,
    $since_ns::BIGINT, $until_ns::BIGINT
)"""


def filters_of(selection: Selection) -> dict[str, str | int | None]:
    """The parts of a selection that choose processes and times, as a query's parameters."""
    return {name: value for name, value in vars(selection).items() if name != "kind"}
