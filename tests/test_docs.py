import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support import nvidia, programs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def test_the_readme_shows_the_quickstart_and_it_runs(workspace):
    example = ROOT / "examples" / "quickstart.py"
    assert example.read_text() in blocks(ROOT / "README.md", "python")
    assert re.search(r"forward\W+\d+\W+100\W", workspace.run([sys.executable, example]).stdout)


def test_the_python_examples_run_and_record(workspace):
    workspace.python("\n".join(blocks(ROOT / "docs" / "recording.md", "python")))
    assert {"forward", "load"} <= {name for (name,) in workspace.sql("select name from spans")}
    assert workspace.stored("from losses") == []


def test_the_queries_run_and_find_rows(workspace):
    workspace.cli("demo", "--steps", 100)
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    queries = [line for line in lines if re.match("gputrail (sql|top)", line)]
    assert len(queries) > 3
    for line in queries:
        assert len(workspace.cli(*shlex.split(line, comments=True)[1:]).stdout.splitlines()) > 2, (
            line
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_gpus_examples_run_and_find_rows(workspace, tmp_path):
    page = ROOT / "docs" / "gpu.md"
    opening = "from tests.cuda import gpu\ngputrail.start(), gpu.initialise(), gpu.launch()\n"
    waiting = "while 'yet' in str(gputrail._native.sources()['nvml']): time.sleep(0.01)"
    workspace.python(opening + "".join(blocks(page, "python")) + waiting, **nvidia.on_stand_ins())
    queries = [query for block in blocks(page, "sql") for query in block.split(";")[:-1]]
    assert [bool(workspace.sql(query)) for query in queries] == [True] * 4

    (tmp_path / "solve.cpp").write_text(
        "".join(blocks(ROOT / "docs" / "native.md", "cpp")) + 'int main() { solve("x", nullptr); }'
    )
    program = nvidia.compile_program(
        tmp_path / "solve.cpp", tmp_path / "solve", *nvidia.WITH_GPUTRAIL
    )
    workspace.cli("run", "--", program)
    assert "solve/x/gemm" in workspace.paths()


def test_the_examples_of_triggers_and_the_budget_run_and_find_rows(workspace):
    workspace.python("".join(blocks(ROOT / "docs" / "triggers.md", "python")))
    workspace.python(programs.FOLDS)
    for page in ("triggers.md", "budget.md"):
        (query,) = blocks(ROOT / "docs" / page, "sql")
        assert workspace.sql(query)
