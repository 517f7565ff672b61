"""A DuckDB connection with the views, over a list of the store's files."""

import glob
from collections.abc import Mapping

import duckdb

from gputrail.schemas import tables
from gputrail.schemas.errors import SettingsError
from gputrail.schemas.losses import Loss
from gputrail.schemas.reports import KernelRules
from gputrail.schemas.tables import RowKind
from gputrail.sinks.views import MACROS, VIEWS, view_sql


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def connect(
    files: Mapping[RowKind, list[str]], rules: KernelRules | None = None
) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.execute("SET enable_progress_bar = false")  # it would draw on stdout
    connection.execute(f"SET VARIABLE _window_ns = {tables.WINDOW_NS}")
    connection.execute(f"SET VARIABLE _buckets_per_doubling = {tables.BUCKETS_PER_DOUBLING}")
    connection.execute(f"SET VARIABLE _too_large = {tables.TOO_LARGE}")
    reasons = ", ".join(
        f"({', '.join(map(_literal, (loss.reason, loss.stage, loss.description)))})"
        for loss in Loss
    )
    connection.execute(
        f"CREATE VIEW _loss_reasons (reason, stage, description) AS VALUES {reasons}"
    )
    _set_rules(connection, rules or KernelRules())
    point_at(connection, files)
    for name in ("_macros", *VIEWS, *MACROS):
        connection.execute(view_sql(name))
    return connection


def _set_rules(connection: duckdb.DuckDBPyConnection, rules: KernelRules) -> None:
    for setting, pattern in vars(rules).items():
        if not pattern:
            continue
        text = _literal(pattern.encode(errors="replace").decode())
        try:
            connection.execute(f"SELECT regexp_matches('', {text})")
        except duckdb.Error as error:
            raise SettingsError(
                f"--{setting.replace('_', '-')} or GPUTRAIL_{setting.upper()} is not a regular "
                f"expression ({str(error).splitlines()[0]}). Write it like 'ring_|p2p_.*_send'."
            ) from None
        connection.execute(f"SET VARIABLE _{setting} = {text}")


def point_at(connection: duckdb.DuckDBPyConnection, files: Mapping[RowKind, list[str]]) -> None:
    """Make the views read these files."""
    for kind, schema in tables.SCHEMAS.items():
        empty = connection.from_arrow(schema.empty_table())
        columns = list(zip(empty.columns, empty.types, strict=True))
        if files.get(kind):
            paths = ", ".join(_literal(glob.escape(file)) for file in files[kind])
            # With a schema, a column that an older file lacks reads as NULL.
            wanted = ", ".join(
                f"'{name}': {{name: '{name}', type: {_literal(str(type_))}, default_value: NULL}}"
                for name, type_ in columns
            )
            options = f"hive_partitioning = false, schema = MAP {{{wanted}}}"
            rows = f"FROM read_parquet([{paths}], {options})"
        else:
            nulls = ", ".join(f'NULL::{type_} AS "{name}"' for name, type_ in columns)
            rows = f"SELECT {nulls} WHERE false"
        connection.execute(f"CREATE OR REPLACE VIEW _{kind} AS {rows}")
