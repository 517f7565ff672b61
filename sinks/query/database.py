"""A DuckDB connection with the views, over a list of the store's files."""

import glob
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import duckdb

from gputrail.schemas import native
from gputrail.schemas.errors import SettingsError
from gputrail.schemas.models.reports import KernelRules
from gputrail.schemas.store import tables
from gputrail.schemas.store.locations import URL_SCHEMES
from gputrail.schemas.store.losses import Loss
from gputrail.schemas.store.tables import RowKind
from gputrail.sinks.query import views
from gputrail.sinks.query.filters import FILTER_MACROS, literal
from gputrail.sinks.query.hangs import table as hang_tables
from gputrail.sinks.storage.data_files import pair_node_totals

# native/otlp/vocabulary.h says which kinds of event each macro is true of.
_KIND_MACROS = {
    "_has_duration": native.NODE_KINDS,
    "_is_gpu_work": native.GPU_WORK_KINDS,
    "_is_transfer": native.TRANSFER_KINDS,
}
# A query with one of these lists the catalogue, or can put a name together as it runs.
_ANY_NAME = re.compile(
    r"\b(show|pragma|information_schema|(duckdb|pragma|pg|sqlite)_\w+|query(_table)?\s*\()", re.I
)
_BUILT_NAME = re.compile(r"\bquery(_table)?\s*\(")
# Each of these views selects from a table that Python computes.
_COMPUTED = {
    "hangs": ("_latest_hangs", hang_tables.latest_hangs),
    "past_hangs": ("_past_hangs", hang_tables.past_hangs),
}
_TEXT_OR_COMMENT = re.compile(r"""("[^"]*")|'[^']*'|--[^\n]*|/\*.*?\*/""", re.DOTALL)


class Database:
    """Defines each view and macro when a query first names it, since defining them takes time."""

    def __init__(
        self, files: Mapping[RowKind, list[str]], rules: KernelRules | None = None
    ) -> None:
        self.connection = _connect()
        self._defined: set[str] = set()
        _set_rules(self.connection, rules or KernelRules())
        self.point_at(files)

    def sql(
        self, query: str, params: list[Any] | dict[str, Any] | None = None
    ) -> duckdb.DuckDBPyRelation:
        self.define_for(query)
        try:
            return self.connection.sql(query, params=params)
        except duckdb.CatalogException:
            self._define(views.DEFINITIONS)  # so that DuckDB's "Did you mean" can name any view
        return self.connection.sql(query, params=params)

    def define_for(self, query: str) -> None:
        if _ANY_NAME.search(query):
            self._define(views.DEFINITIONS)
        words = re.findall(r"\w+", query.lower())
        self._define(word for word in words if word in views.DEFINITIONS)
        code = _TEXT_OR_COMMENT.sub(r" \1 ", query.lower())
        for view, (table, compute) in _COMPUTED.items():
            if re.search(rf"\b{view}\b", code) or _BUILT_NAME.search(code):
                self.connection.register(table, compute(self.sql))

    def point_at(
        self, files: Mapping[RowKind, list[str]], processes: Sequence[str] | None = None
    ) -> None:
        """Make the views read these files, and in them only these processes if any are given."""
        connection = self.connection
        scheme = next((paths[0].partition("://")[0] for paths in files.values() if paths), None)
        if scheme in URL_SCHEMES and scheme not in connection.list_filesystems():
            from gputrail.sinks.storage.backends.for_duckdb import ReadOnlyFileSystem

            connection.register_filesystem(ReadOnlyFileSystem(scheme))
        rollups = files.get(RowKind.ROLLUPS, [])
        totals = [] if processes else files.get(RowKind.NODE_TOTALS, [])  # they name no process
        totals_of = pair_node_totals(rollups, totals)
        files = {**files, RowKind.NODE_TOTALS: [totals_of.get(path, path) for path in rollups]}
        for kind, schema in tables.SCHEMAS.items():
            if processes and kind is RowKind.NODE_TOTALS:
                schema = schema.append(tables.LABELS.field("process"))
            empty = connection.from_arrow(schema.empty_table())
            columns = list(zip(empty.columns, empty.types, strict=True))
            if files.get(kind):
                paths = ", ".join(literal(glob.escape(file)) for file in files[kind])
                # With a schema, a column that an older file lacks reads as NULL.
                wanted = ", ".join(
                    f"'{name}': {{name: '{name}', type: {literal(str(type_))}, "
                    "default_value: NULL}"
                    for name, type_ in columns
                )
                options = f"hive_partitioning = false, schema = MAP {{{wanted}}}"
                rows = f"FROM read_parquet([{paths}], {options})"
                if processes and "process" in schema.names:
                    rows += f" WHERE process IN ({', '.join(map(literal, processes))})"
            else:
                nulls = ", ".join(f'NULL::{type_} AS "{name}"' for name, type_ in columns)
                rows = f"SELECT {nulls} WHERE false"
            connection.execute(f"CREATE OR REPLACE VIEW _{kind} AS {rows}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    def _define(self, names: Iterable[str]) -> None:
        for name in views.with_dependencies(names):
            if name not in self._defined:
                if name in _COMPUTED:
                    self.connection.register(_COMPUTED[name][0], hang_tables.SCHEMA.empty_table())
                # An interrupt may have come between its definition and the next line.
                sql = views.DEFINITIONS[name].replace("CREATE", "CREATE OR REPLACE", 1)
                self.connection.execute(sql)
                self._defined.add(name)


def _connect() -> duckdb.DuckDBPyConnection:
    """Open DuckDB with the settings, and the constants that the views take from Python."""
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.execute("SET enable_progress_bar = false")  # it would draw on stdout
    # Where it guesses that a side has few rows, DuckDB would do an ASOF join in quadratic time.
    connection.execute("SET asof_loop_join_threshold = 0")
    connection.execute(f"SET VARIABLE _window_ns = {tables.WINDOW_NS}")
    connection.execute(f"SET VARIABLE _coarse_window_ns = {tables.COARSE_WINDOW_NS}")
    connection.execute(f"SET VARIABLE _buckets_per_doubling = {tables.BUCKETS_PER_DOUBLING}")
    connection.execute(f"SET VARIABLE _too_large = {tables.TOO_LARGE}")
    connection.execute(FILTER_MACROS)
    for macro, kinds in _KIND_MACROS.items():
        listed = ", ".join(map(literal, kinds))
        connection.execute(f"CREATE MACRO {macro}(kind) AS kind IN ({listed})")
    is_whole_graph = f"kind = 'kernel' AND name = {literal(native.WHOLE_GRAPH)}"
    connection.execute(f"CREATE MACRO _is_whole_graph(kind, name) AS {is_whole_graph}")
    reasons = ", ".join(
        f"({', '.join(map(literal, (loss.reason, loss.stage, loss.description)))})" for loss in Loss
    )
    connection.execute(
        f"CREATE VIEW _loss_reasons (reason, stage, description) AS VALUES {reasons}"
    )
    rules = ", ".join(
        f"({4 if communicates else 3}, {literal(pattern)}, {literal(description)})"
        for communicates, pattern, description in native.KERNEL_RULES
    )
    connection.execute(f"CREATE VIEW _recorders_kernel_rules AS VALUES {rules}")
    return connection


def _set_rules(connection: duckdb.DuckDBPyConnection, rules: KernelRules) -> None:
    for setting, pattern in vars(rules).items():
        if not pattern:
            continue
        text = literal(pattern)
        try:
            connection.execute(f"SELECT regexp_matches('', {text})")
        except duckdb.Error as error:
            raise SettingsError(
                f"--{setting.replace('_', '-')} or GPUTRAIL_{setting.upper()} is not a regular "
                f"expression ({str(error).splitlines()[0]}). Write it like 'ring_|p2p_.*_send'."
            ) from None
        connection.execute(f"SET VARIABLE _{setting} = {text}")
