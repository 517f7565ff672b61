"""The SQL views, one to a file. Their comments are the reference page."""

from importlib.resources import files

# In the order in which they depend on each other. Those of reports defer their binding, which would
# otherwise slow the opening of every store.
VIEWS = (
    "spans",
    "node_stats",
    "node_windows",
    "allocations",
    "processes",
    "losses",
    "rejected",
    "path_tree",
    "kernel_rules",
    "gpu_timeline",
    "gpu_steps",
    "gpu_gaps",
    "gpu_late_ranges",
    "device_readings",
    "allocator_readings",
    "collectives",
    "stragglers",
    "memory_usage",
    "memory_timeline",
    "memory_holders",
    "memory_growth",
)

# Table macros that have no view, as they mean nothing without arguments.
MACROS = ("diff",)


def view_sql(name: str) -> str:
    return files(__name__).joinpath(f"{name}.sql").read_text(encoding="utf-8")
