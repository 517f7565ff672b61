"""Turns DuckDB's errors into ours, with a hint at the fix."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

import duckdb

from gputrail.schemas.errors import QueryError, StoreError
from gputrail.sinks.query.views import VIEWS

# DuckDB reads S3 through Python. Of what that raises it keeps only the text, with its traceback.
_FROM_PYTHON = re.compile(r"Traceback \(most recent.*\n\w+: \[Errno (\d+)\] ", re.DOTALL)
_OF_A_FILE = re.compile(r"row_kind=\w+/day=|TProtocolException|ZSTD|Parquet file")


def is_outage(error: Exception) -> bool:
    """Whether the store's server failed, and not the query."""
    found = _FROM_PYTHON.search(str(error))
    return found is not None and int(found[1]) == errno.EIO


def message_of(error: Exception) -> str:
    return _FROM_PYTHON.sub("", str(error)).strip()


@contextmanager
def query_errors() -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        message = message_of(error)
        if is_outage(error):
            raise StoreError(f"cannot read the store ({message}). Try again.") from error
        if isinstance(error, duckdb.OutOfMemoryException):
            message = (
                f"the query needs more room ({message.splitlines()[0]}). Narrow it, as with "
                "--since or --rank, raise --query-bytes, or set TMPDIR to a disk with more space."
            )
        elif isinstance(error, duckdb.CatalogException):
            message += f"\nThe views are {', '.join(VIEWS)}; `describe spans` lists one's columns."
        elif isinstance(error, duckdb.BinderException):
            message += "\n`describe VIEW` lists a view's columns, and text takes 'single quotes'."
        elif isinstance(error, duckdb.ParserException):
            message += (
                "\nWrite one DuckDB SELECT, in quotes; for a file, use: gputrail sql - < FILE"
            )
        elif _OF_A_FILE.search(message):
            message += "\nA file of the store may be damaged. To find it: gputrail verify"
        raise QueryError(message) from error
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # as DuckDB passes Ctrl-C on
            raise KeyboardInterrupt from None
        raise
