"""Queries typed by a user: each must be one statement that only reads."""

import re

import duckdb

from gputrail.schemas.errors import QueryError
from gputrail.sinks.query.connection import scratch
from gputrail.sinks.query.errors import query_errors
from gputrail.sinks.query.store import Store

ONE_SELECT = (
    "give exactly one SELECT that only reads, such as: select * from node_stats. A PIVOT needs its "
    "IN (...) list."
)

_WRITING_NODE = re.compile(r'"type":"\w+_QUERY_NODE"|"function_name":"json_execute_serialized_sql"')


def decode_query(saved: bytes) -> str:
    try:
        return saved.decode("utf-8-sig")
    except UnicodeError as error:
        raise QueryError(f"the query is not UTF-8 ({error}). Save it as UTF-8.") from error


def select(store: Store, query: str) -> duckdb.DuckDBPyRelation:
    """Run one SELECT, and refuse all else: a stray COPY could overwrite the store's files."""
    with query_errors():
        statements = scratch().extract_statements(query)
        if (
            len(statements) != 1
            or statements[0].type != duckdb.StatementType.SELECT
            or _writes(query)
        ):
            raise QueryError(f"{ONE_SELECT} To save a result, redirect --format csv to a file.")
        return store.sql(without_semicolons(query))


def without_semicolons(statement: str) -> str:
    """Blank the semicolons, as DuckDB cannot build on a statement with a comment after one."""
    text = bytearray(statement.encode())
    for at, _ in duckdb.tokenize(statement):
        if text[at : at + 1] == b";":
            text[at : at + 1] = b" "
    return text.decode()


def _writes(query: str) -> bool:
    """Whether a COPY or a DELETE hides in the WITH clause of what DuckDB calls a SELECT."""
    [(tree,)] = scratch().execute("SELECT json_serialize_sql(?)", [query]).fetchall()
    return _WRITING_NODE.search(tree) is not None
