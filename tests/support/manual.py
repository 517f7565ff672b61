"""The fenced blocks of the README and of docs/, and how a test takes one to run."""

import os
import re
import shlex
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
STRICT_BASH = ["bash", "-euo", "pipefail", "-c"]

_FENCED = re.compile(r"^[ \t]*(```+|~~~+) *(\w*).*\n((?:.*\n)*?)[ \t]*\1[ \t]*$", re.MULTILINE)

# The `train.py` of the examples. Its step 150 is slow.
TRAIN = """
import time
import gputrail

gputrail.start()
for step in range(1, 161):
    gputrail.step()
    with gputrail.range("train_step"), gputrail.range("forward"):
        time.sleep(0.3 if step == 150 else 0.001)
"""


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str = field(repr=False)


def blocks_of(page):
    text = page.read_text()
    return [
        Block(
            page.name, text.count("\n", 0, found.start()) + 1, found[2], textwrap.dedent(found[3])
        )
        for found in _FENCED.finditer(text)
    ]


def blocks(page, language):
    return [block.text for block in blocks_of(page) if block.language == language]


@dataclass(frozen=True)
class Example:
    """The one block of a page that holds these words."""

    page: str
    words: str

    @property
    def block(self):
        (page,) = [page for page in PAGES if page.name == self.page]
        found = [block for block in blocks_of(page) if self.words in block.text]
        assert len(found) == 1, f"{self} fits {len(found)} blocks"
        return found[0]

    @property
    def text(self):
        return self.block.text

    def replacing(self, places):
        """Its text, with the test's own in place of each of a reader's hosts, files and secrets."""
        text = self.text
        for theirs, ours in places.items():
            assert theirs in text, f"{self} no longer has {theirs}"
            text = text.replace(theirs, str(ours))
        return text


def examples(page, **words):
    """Hand a test these blocks of a page as arguments. test_coverage.py counts them as tested."""
    taken = [Example(page, each) for each in words.values()]
    return pytest.mark.parametrize(list(words), [taken], ids=[page])


def path_with(*folders):
    """A PATH on which `gputrail` and `python` are those under test."""
    return os.pathsep.join(map(str, [*folders, Path(sys.executable).parent, os.environ["PATH"]]))


def shell(workspace, script, **variables):
    """Run it in the workspace's folder. Each of its commands must succeed."""
    # `set -e` lets the left side of && fail.
    script = "".join(
        f"{line}\ntest $? = 0\n" if " && " in line else f"{line}\n" for line in script.splitlines()
    )
    done = workspace.run([*STRICT_BASH, script], **{"PATH": path_with()} | variables)
    assert "Traceback" not in done.stderr
    return done


def start_shell(workspace, script, **variables):
    """Start one that ends in a daemon, which then gets the signals that the process is sent."""
    *before, last = script.splitlines()
    lines = [f"cd {shlex.quote(str(workspace.folder))}", *before, f"exec {last}"]
    return workspace.start([*STRICT_BASH, "\n".join(lines)], **{"PATH": path_with()} | variables)


def stand_in(workspace, name, script):
    """Write a shell script by this name, and return its folder."""
    program = workspace.folder / "bin" / name
    program.parent.mkdir(exist_ok=True)
    program.write_text(f"#!/bin/bash\nset -eu\n{textwrap.dedent(script)}\n")
    program.chmod(0o755)
    return program.parent
