"""The process in which SQL from the network runs. sandbox.py starts it and watches it."""

import glob
import io
import json
import os
import resource
import signal
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from gputrail.schemas.errors import GputrailError, QueryError, StoreError
from gputrail.schemas.models.reports import Format, KernelRules
from gputrail.schemas.store.tables import RowKind
from gputrail.sinks.query.database import Database
from gputrail.sinks.query.errors import query_errors
from gputrail.sinks.query.user_queries import ONE_SELECT, without_semicolons
from gputrail.sinks.query.views import MACROS, VIEWS
from gputrail.sinks.reports.render import plain_rows, write_rows

ARROW = "arrow"

_THREADS = 4
_BATCH_ROWS = 10_000
_RESULTS_IN_MEMORY = 16  # the server holds as many, for clients that are slow to read

# A SELECT can call functions that write files, as enable_logging() does, or run SQL that we have
# not seen, as query() does.
_TABLE_FUNCTIONS = {
    *("range", "generate_series", "unnest", "json_each", "json_tree", "summary"),
    *("histogram", "histogram_values", "duckdb_columns", "duckdb_functions", "duckdb_views"),
    *MACROS,
    *(f"{view}_where" for view in VIEWS),
}
_REFUSED_FUNCTIONS = {"json_serialize_plan", "write_log"}


@dataclass(frozen=True)
class Job:
    query: str
    form: str  # a Format, or ARROW
    max_rows: int
    may_truncate: bool
    seconds: float
    memory_bytes: int
    folder: str
    files: dict[str, list[str]]
    rules: dict[str, str | None]

    def out_of_memory(self) -> str:
        return (
            f"the query needs over {self.memory_bytes >> 20:,} MB. Narrow it, as with a _where() "
            "macro, or raise --query-bytes."
        )


def _locked_database(job: Job) -> Database:
    files = {RowKind(kind): paths for kind, paths in job.files.items()}
    database = Database(files, KernelRules(**job.rules))
    connection = database.connection
    # DuckDB checks a path both as a pattern and as the file that it matches.
    connection.execute("SET allowed_directories = ?", [[job.folder, glob.escape(job.folder)]])
    connection.execute(
        f"""SET threads = {min(_THREADS, len(os.sched_getaffinity(0)))};
            SET memory_limit = '{job.memory_bytes * 3 // 4} B';
            SET temp_directory = '';
            SET autoload_known_extensions = false;
            SET python_enable_replacements = false;
            SET enable_external_access = false;
            SET lock_configuration = true"""
    )
    return database


def _check(connection: duckdb.DuckDBPyConnection, query: str) -> None:
    def check_node(node: dict[str, Any]) -> dict[str, Any]:
        kind, name = str(node.get("type")), str(node.get("function_name")).lower()
        if kind == "TABLE_FUNCTION":
            name = str(node["function"].get("function_name")).lower()
        if name in _REFUSED_FUNCTIONS or (
            kind == "TABLE_FUNCTION" and name not in _TABLE_FUNCTIONS
        ):
            raise QueryError(f"{name}() cannot be used over HTTP. Use it with `gputrail sql`.")
        if kind.endswith("_QUERY_NODE"):  # such as a COPY in a WITH clause
            raise QueryError(ONE_SELECT)
        return node

    [(text,)] = connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
    tree = json.loads(text, object_hook=check_node)
    if tree.get("error_type") == "parser":
        raise QueryError(f"Parser Error: {tree['error_message']}")
    if tree["error"] or len(tree["statements"]) != 1:
        raise QueryError(ONE_SELECT)


def answer(job: Job) -> tuple[bytes, bool]:
    """Returns the result, and whether it has more rows."""
    with query_errors(), _locked_database(job) as database:
        try:
            _check(database.connection, job.query)
            relation = database.sql(without_semicolons(job.query)).limit(job.max_rows + 1)
            body, has_more = (_as_arrow if job.form == ARROW else _as_text)(relation, job)
        except (duckdb.OutOfMemoryException, MemoryError):
            raise QueryError(job.out_of_memory()) from None
        except duckdb.PermissionException:
            raise QueryError("over HTTP, a query can read only the store.") from None
        except RecursionError:
            raise QueryError("the query is nested too deeply.") from None
    if len(body) > job.memory_bytes // _RESULTS_IN_MEMORY:
        raise QueryError(
            f"the result is over {job.memory_bytes // _RESULTS_IN_MEMORY >> 20:,} MB, a sixteenth "
            "of --query-bytes. Choose fewer rows or columns, or use `gputrail export parquet`."
        )
    if has_more and not job.may_truncate:
        raise QueryError(
            f"the result has over {job.max_rows:,} rows. Add a LIMIT, raise --query-rows, or use "
            "`gputrail export parquet`."
        )
    return body, has_more


def _as_text(relation: duckdb.DuckDBPyRelation, job: Job) -> tuple[bytes, bool]:
    rows: Iterator[Any] = plain_rows(relation)
    out = io.StringIO(newline="")
    write_rows(relation, islice(rows, job.max_rows), Format(job.form), out)
    return out.getvalue().encode(), next(rows, None) is not None


def _as_arrow(relation: duckdb.DuckDBPyRelation, job: Job) -> tuple[bytes, bool]:
    table, out = relation.to_arrow_table(_BATCH_ROWS), io.BytesIO()
    with pa.ipc.new_stream(out, table.schema) as stream:
        stream.write_table(table.slice(0, job.max_rows))
    return out.getvalue(), len(table) > job.max_rows


def _serve(channel: Connection) -> None:
    with suppress(OSError):  # when the host runs out of memory, we go before a training job does
        Path("/proc/self/oom_score_adj").write_text("1000")
    for limit in (resource.RLIMIT_FSIZE, resource.RLIMIT_CORE):
        resource.setrlimit(limit, (0, 0))
    channel.send_bytes(b"ready")
    while True:
        job = Job(**json.loads(channel.recv_bytes()))
        signal.alarm(int(job.seconds) + 10)  # in case the server is killed meanwhile
        try:
            body, has_more = answer(job)
            outcome: dict[str, object] = {"truncated": has_more}
        except (GputrailError, pa.ArrowException, OSError) as error:
            body, outcome = (
                b"",
                {"error": str(error), "is_temporary": isinstance(error, StoreError)},
            )
        channel.send_bytes(json.dumps(outcome).encode())
        channel.send_bytes(body)
        signal.alarm(0)
        del body


if __name__ == "__main__":
    _serve(Connection(0))
