"""Queries typed by a user: one statement that only reads, and errors that help."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager

import duckdb

from gputrail.schemas.errors import QueryError
from gputrail.sinks.store import Store
from gputrail.sinks.views import VIEWS


def decode_query(saved: bytes) -> str:
    """The text of a query file, as an editor or a shell on any system saves it."""
    is_utf16 = saved.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return saved.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeError as error:
        raise QueryError(f"the query is not UTF-8 ({error}). Save it as UTF-8.") from error


def select(store: Store, query: str) -> duckdb.DuckDBPyRelation:
    """Refuses anything else, since a stray COPY could overwrite the store's own files."""
    with query_errors():
        statements = duckdb.extract_statements(query)
        if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
            raise QueryError(
                "give exactly one SELECT, such as: select * from node_stats limit 5. "
                "To save the result, add --format csv and redirect it to a file."
            )
        return store.sql(query)


@contextmanager
def query_errors() -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        message = str(error).strip()
        if isinstance(error, duckdb.CatalogException | duckdb.BinderException):
            message += f"\nThe views are {', '.join(VIEWS)}; `describe spans` lists one's columns."
        elif isinstance(error, duckdb.ParserException):
            message += "\nWrite one DuckDB SELECT, in quotes, with 'single quotes' around text."
        raise QueryError(message) from error
