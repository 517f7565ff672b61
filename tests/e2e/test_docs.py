"""The pages' links. tests/e2e/manual/test_coverage.py says where their examples are run."""

import re

import pytest

from tests import ROOT
from tests.support.manual import PAGES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    tops = "native|producers|pipeline|sinks|schemas|src|tests|benchmarks|deploy|examples"
    named = re.findall(rf"[` ]((?:{tops})/[\w/.]*[\w/])", page.read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []
