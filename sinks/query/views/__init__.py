"""The SQL views, one to a file, in folders by subject. Their comments are the reference page."""

from pathlib import Path

# Each tuple is in the order in which its files depend on each other.
BASIC_VIEWS = (
    "spans",
    "node_stats",
    "node_windows",
    "allocations",
    "losses",
    "folded",
    "rejected",
    "expired",
    "device_readings",
    "allocator_readings",
    "kernel_rules",  # it also sets the variables that _communicates() reads
)
# These take long to bind, so a connection gets them when a query needs them.
REPORT_VIEWS = (
    "processes",
    "runs",
    "captures",
    "folded_stretches",
    "open_ranges",
    "path_tree",
    "gpu_timeline",
    "gpu_steps",
    "gpu_gaps",
    "gpu_late_ranges",
    "memory_usage",
    "memory_timeline",
    "memory_holders",
    "memory_growth",
    "collectives",
    "stragglers",
    "capture_steps",
    "stack_samples",
    "hot_functions",
    "jit_compiles",
    "jit_traces",
    "jit_functions",
    "jit_reasons",
    "jit_steps",
)
VIEWS = BASIC_VIEWS + REPORT_VIEWS

# Table macros that have no view, as they mean nothing without arguments.
MACROS = ("diff",)

# Views and macros that the reports' views are built on.
PARTS = ("run_members", "labels", "holes", "gpu_work")

_FILES = {file.stem: file for file in Path(__file__).parent.rglob("*.sql")}


def view_sql(name: str) -> str:
    return _FILES[name].read_text(encoding="utf-8")
