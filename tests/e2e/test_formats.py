"""What any release stored must open whole in this one."""

import json
import tarfile
from pathlib import Path

import pytest
from deltalake import DeltaTable

from gputrail.schemas.store.tables import TABLE
from tests.e2e.fixtures.make_release import answers

FIXTURES = Path(__file__).with_name("fixtures")
ARCHIVES = sorted(FIXTURES.glob("*.tar.*"))
RELEASES = sorted(FIXTURES.glob("release-*.tar.xz"))


def assert_same_answers(workspace, expected):
    """Columns may be added, and advice reworded."""
    found = answers(workspace)
    for view, rows in expected.items():
        assert rows, f"the fixture has nothing in {view}"
        columns = [name for name in rows[0] if name != "description"]

        def comparable(rows, columns=columns):
            return sorted(json.dumps([row[name] for name in columns]) for row in rows)

        assert comparable(found[view]) == comparable(rows), view


def unpack(archive, workspace):
    """Returns the answers that it must give."""
    with tarfile.open(archive) as files:
        files.extractall(workspace.folder, filter="tar")
    return json.loads((workspace.folder / "expected.json").read_text())


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.name)
def test_a_kept_store_and_spool_give_the_answers_that_they_gave(workspace, archive):
    expected = unpack(archive, workspace)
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


@pytest.mark.parametrize("archive", RELEASES, ids=lambda archive: archive.name)
def test_a_releases_messages_on_a_topic_give_the_answers_that_they_gave(kafka, archive):
    expected = unpack(archive, kafka)
    kafka.send(*(file.read_bytes() for file in sorted((kafka.folder / "topic").iterdir())))
    kafka.deliver()
    assert_same_answers(kafka, expected["store, spool and topic"])
    kafka.cli("maintain", "--delete-now")
    kafka.cli("verify")
