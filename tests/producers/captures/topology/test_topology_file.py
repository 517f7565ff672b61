import codecs
import json

import pytest

from gputrail import CaptureMechanism, GputrailError
from gputrail.schemas.config.topology import Budgets, Nsys, Replica, Topology, Window, read_topology
from tests import ROOT

EXAMPLE = ROOT / "examples" / "topology.toml"
SMALL = """service = "café"
[[replicas]]
name = "a"
rank_command = '''python "my worker.py" \\
    --rank {rank} $HOME'''
[[windows]]
name = "w"
duration_seconds = 2
"""


def read(tmp_path, content):
    (tmp_path / "t.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_topology(tmp_path / "t.toml")


def test_mechanisms_are_ordered_as_listed_and_not_by_the_alphabet():
    managed, engine = CaptureMechanism
    assert json.dumps([managed, engine]) == '["managed_collection", "engine_trace"]'
    assert sorted([engine, managed]) == [managed, engine]
    assert (managed <= engine, managed > engine, managed >= engine) == (True, False, False)
    assert CaptureMechanism.default() is managed


def test_the_defaults_are_the_contracts(tmp_path):
    topology = read(tmp_path, SMALL)
    assert topology.mechanism is CaptureMechanism.MANAGED_COLLECTION
    assert (topology.budgets.arm_seconds, topology.budgets.control_seconds) == (60, 60)
    assert list(map(topology.budgets.finalize_seconds_of, CaptureMechanism)) == [300, 3600]
    words = ("python", "my worker.py", "--rank", "{rank}", "$HOME")
    assert topology.replicas[0].rank_command == words


def test_a_file_may_have_a_byte_order_mark_and_crlf_but_must_be_utf8(tmp_path):
    saved = codecs.BOM_UTF8 + SMALL.replace("\n", "\r\n").encode()
    assert read(tmp_path, saved) == read(tmp_path, SMALL)
    with pytest.raises(GputrailError, match="save it as UTF-8"):
        read(tmp_path, SMALL.encode("utf-16"))


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('service = "café"', "", "service: it is missing"),
        ('"café"', "café", r"not valid TOML.*line 1"),
        ('"café"', '"s"\nversion = 1.10', "version: it must be text; put it in quotes"),
        ('"café"', '"s"\nformat = 2', "has format 2; upgrade"),
        ('"café"', '"s"\nformat = 0', "format: .*should be 1"),
        ('"café"', '"s"\nformat = "2"', "format: .*should be 1"),
        ("[[windows]]", "[windows]", r"write each as \[\[windows\]\]"),
        ("duration_seconds", "duration", "windows no. 1: .* did you mean 'duration_seconds'"),
        ("= 2", "= 0", "greater than 0"),
        ("= 2", "= nan", "finite"),
        ("= 2", "= true", "must be a number"),
        ("= 2", '= 2\nworkload = "x"', "either `duration_seconds` or a `workload`"),
        ("= 2", '= 2\n[[windows]]\nname = "w"\nworkload = "x"', "2 windows have the name 'w'"),
        ('"w"', '"../w"', "it names a folder"),
        ("$HOME", "| tee log", "no shell runs it, so `|`"),
        ("'''python", "'''A=1 python", "use `environment`"),
        ('worker.py"', "worker.py", "No closing quotation"),
        ("rank_command", "command", "use `rank_command`"),
        ('"a"', '"a"\nengine = "vllm"', "go together"),
        ('"a"', '"a"\nranks = 3\ndata_parallel = 2', "a multiple of"),
        ('"a"', '"a"\naddress = "8000"', "write it like"),
        ('"a"', '"a"\naddress = "file:///etc"', "write it like"),
        ('"a"', '"a"\naddress = "http://me:sk-secret@localhost"', "must not hold a password"),
        ('"a"', '"a"\napi_key_variable = "sk-secret"', "the name of a variable"),
        ('"a"', '"a"\napi_key = "sk-secret"', "did you mean 'api_key_variable'"),
    ],
)
def test_a_mistake_is_named_and_no_value_is_repeated(tmp_path, old, new, said):
    with pytest.raises(GputrailError, match=said) as raised:
        read(tmp_path, SMALL.replace(old, new))
    assert "t.toml" in str(raised.value)
    assert "sk-secret" not in str(raised.value)


def test_the_command_refuses_a_missing_file_and_flags_that_do_not_belong(workspace):
    for arguments, said in [
        (["--topology=none.toml"], "cannot read the topology none.toml"),
        (["--topology=none.toml", "--duration=1"], "goes only with"),
        (["--mechanism=engine_trace"], "add --topology"),
    ]:
        assert said in workspace.cli("capture", *arguments, expect=1).stderr


def test_the_page_shows_the_example_and_names_every_key(tmp_path):
    page = (ROOT / "docs" / "topologies.md").read_text()
    assert EXAMPLE.read_text() in page
    for block in page.split("```toml\n")[1:]:
        read(tmp_path, block.partition("```")[0])
    keys = {
        key for table in (Topology, Replica, Window, Budgets, Nsys) for key in table.model_fields
    }
    assert [key for key in keys if f"`{key}`" not in page and f"[{key}]" not in page] == []
