"""The pages' links. tests/e2e/manual/test_coverage.py says where their examples are run."""

import re

import pytest

from tests import ROOT
from tests.support.manual import PAGES, blocks_of

__all__ = ["ROOT", "blocks"]


def blocks(page, language):
    return [block.text for block in blocks_of(page) if block.language == language]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
