"""The SQL views: one to a file, in folders by subject.

To add a view, write `<subject>/<name>.sql` and run `make generate`. No list has to name it.

- The file begins with a comment that says what a row is, and has `CREATE VIEW <name>`. Each column
  of that view is on a line of its own, under a comment unless it means the same as the first column
  of that name in docs/views.md, which these comments become. `losses/rejected.sql` is an example.
- It reads the store's rows from `_spans`, `_rollups`, `_batches` and so on, one for each value of
  RowKind in schemas/store/tables.py. Take counts and totals from `_rollups`: `_spans` lacks the
  executions that were folded, and its rows expire sooner.
- It may use what another file defines, if it calls that as a macro or names it right after FROM
  or JOIN. A CTE must therefore not have the name of a view.
- A view that is costly to compute also has a macro `<name>_where(service, version, host, rank,
  since_ns, until_ns)`, which filters first and does so with `_is()` and `_in_time()`. Reports call
  it through filters.view_where(). `jit/jit_functions.sql` is a short example. Its
  `defer_binding` keeps DuckDB from planning the view for a query that calls only the macro.
- A name that begins with `_` is private, whether it is a file's, a view's or a macro's.
"""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_COMMENT = re.compile(r"^ *--.*", re.MULTILINE)
_USE = re.compile(r"\b(?:from|join)\s+(\w+)|\b(\w+)\(", re.IGNORECASE)

# The path and the text of each file, by its name.
PATHS = {path.stem: path for path in sorted(Path(__file__).parent.rglob("*.sql"))}
FILES = {file: path.read_text(encoding="utf-8") for file, path in PATHS.items()}
# The file that defines each view and macro.
FILE_OF = {
    name: file for file, sql in FILES.items() for name in re.findall(r"\nCREATE \w+ (\w+)", sql)
}

VIEWS = tuple(name for name in FILES if name[0] != "_" and f"CREATE VIEW {name} " in FILES[name])
# These table macros have no view, as they mean nothing without arguments.
MACROS = tuple(name for name in FILES if name[0] != "_" and name not in VIEWS)


def with_dependencies(files: Iterable[str]) -> list[str]:
    """These files and those that they use, each after all that it uses."""
    return list(dict.fromkeys(needed for file in files for needed in _needed_for(file)))


@cache
def _needed_for(file: str) -> list[str]:
    names = (table or macro for table, macro in _USE.findall(_COMMENT.sub("", FILES[file])))
    used = {FILE_OF[name] for name in names if name in FILE_OF} - {file}
    return [*with_dependencies(sorted(used)), file]
