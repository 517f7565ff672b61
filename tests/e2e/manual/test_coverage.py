"""Each fenced block of the README and of docs/ is taken by a test.

A test takes a block with `@examples(page, argument="words in it")`, which hands it the block's
text. The claims are read from the tests themselves, so one goes when its test does.
test_unrunnable.py has the blocks that can only be checked, each with the reason.
"""

import ast
import inspect
import textwrap
from importlib import import_module

import pytest

from tests import ROOT
from tests.support.manual import PAGES, Example, blocks_of, examples

# Tests that run all of a page's blocks in a language, and how many they have answers for.
WHOLE_PAGES = {
    (
        "cookbook.md",
        "sql",
        12,
    ): "sinks.reports.test_cookbook.test_each_recipe_gives_the_known_answer",
    (
        "profilers.md",
        "sql",
        2,
    ): "producers.captures.agent.test_operators.test_a_request_reaches_an_unmodified_training_job",
    ("s3.md", "python", 1): (
        "sinks.storage.s3.test_workers.test_polars_reads_a_local_store_before_and_after_compaction"
    ),
}


def taken_by(test):
    """The blocks that a test is handed and reads."""
    marks = getattr(test, "pytestmark", [])
    if any(mark.name in ("skip", "xfail") for mark in marks):
        return set()
    handed = {
        name: value
        for mark in marks
        if mark.name == "parametrize" and isinstance(mark.args[0], list)
        for name, value in zip(mark.args[0], mark.args[1][0], strict=False)
        if isinstance(value, Example)
    }
    source = ast.parse(textwrap.dedent(inspect.getsource(test)))
    read = {node.id for node in ast.walk(source) if isinstance(node, ast.Name)}
    return {example.block for name, example in handed.items() if name in read}


def taken_one_by_one():
    for file in ROOT.glob("tests/**/test_*.py"):
        if "\n@examples(" in file.read_text():
            module = import_module(".".join(file.relative_to(ROOT).with_suffix("").parts))
            for name, test in inspect.getmembers(module, inspect.isfunction):
                if name.startswith("test_"):
                    yield from taken_by(test)


def taken_by_the_page():
    for (page, language, count), name in WHOLE_PAGES.items():
        module, _, test = name.rpartition(".")
        source = inspect.getsource(getattr(import_module(f"tests.{module}"), test))
        assert f'{page}", "{language}")' in source, f"{name} no longer reads {page}"
        found = [each for each in blocks_of(ROOT / "docs" / page) if each.language == language]
        assert len(found) == count, f"{name} must have an answer for each block of {page}"
        yield from found


def test_each_block_is_taken_by_a_test():
    taken = {*taken_one_by_one(), *taken_by_the_page()}
    left = [block for page in PAGES for block in blocks_of(page) if block not in taken]
    assert left == [], "run each in a test that has @examples(...)"


def test_a_block_is_found_however_it_is_fenced(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```\na\n```\n\n- b\n\n  ```sh x\n  c\n  ```\n\n~~~c\nd\n~~~\n````md\n```\n````"
    )
    assert [(block.line, block.language, block.text) for block in blocks_of(page)] == [
        (1, "", "a\n"),
        (7, "sh", "c\n"),
        (11, "c", "d\n"),
        (14, "md", "```\n"),
    ]


def test_a_block_that_is_not_read_or_whose_test_is_skipped_is_not_taken():
    @examples("budget.md", command="gputrail run", query="from folded")
    def reads_one(command, query):
        return query.text

    assert [block.language for block in taken_by(reads_one)] == ["sql"]
    assert taken_by(pytest.mark.skip(reads_one)) == set()
