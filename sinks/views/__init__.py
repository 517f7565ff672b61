"""The SQL views, one to a file. Their comments are the reference page."""

from importlib.resources import files

# In the order in which they depend on each other.
VIEWS = (
    "spans",
    "node_stats",
    "node_windows",
    "allocations",
    "processes",
    "losses",
    "rejected",
    "gpu_timeline",
    "device_readings",
    "allocator_readings",
    "collectives",
    "stragglers",
)

# Table macros that have no view, as they mean nothing without arguments.
MACROS = ("diff",)


def view_sql(name: str) -> str:
    return files(__name__).joinpath(f"{name}.sql").read_text(encoding="utf-8")
