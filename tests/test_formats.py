"""What any release stored must open whole in this one."""

import json
import subprocess
from pathlib import Path

import pytest
from deltalake import DeltaTable

from gputrail import _native
from gputrail.schemas.tables import STORE_FORMAT, TABLE
from tests.fixtures.make_format import answers

ARCHIVES = sorted(Path(__file__).with_name("fixtures").glob("format-*.tar.gz"))


def assert_same_answers(workspace, expected):
    """Columns may be added, and advice reworded."""
    found = answers(workspace)
    for view, rows in expected.items():
        assert rows, f"the fixture has nothing in {view}"
        columns = [name for name in rows[0] if name != "description"]

        def comparable(rows, columns=columns):
            return sorted(json.dumps([row[name] for name in columns]) for row in rows)

        assert comparable(found[view]) == comparable(rows), view


def test_the_present_formats_have_a_fixture():
    assert len(ARCHIVES) >= max(
        STORE_FORMAT, _native.SPOOL_FORMAT, _native.MESSAGE_FORMAT, _native.RING_FORMAT
    )


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.name)
def test_a_kept_store_and_spool_give_the_answers_that_they_gave(workspace, archive):
    subprocess.run(["tar", "-xzf", archive, "-C", workspace.folder], check=True)
    expected = json.loads((workspace.folder / "expected.json").read_text())
    assert_same_answers(workspace, expected["store"])

    assert workspace.deliver().duplicates > 0
    assert_same_answers(workspace, expected["store and spool"])
    assert {field.name for field in DeltaTable(workspace.store).schema().fields} == set(TABLE.names)
    assert workspace.stored(
        "select name, unfinished from spans where service = 'killed' order by span_id"
    ) == [
        ("open at death", True),
        ("leak", False),
        ("published", False),
        ("only in the rings", False),
        ("last words", False),
    ]
