"""The checker's short form, and proof that it can fail."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from deploy.local_kafka import missing_tool
from tests import ROOT
from tests.harness.faults.kinds import KINDS
from tests.support.missing import missing

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]


@pytest.fixture
def check(tmp_path_factory):
    if reason := missing_tool():
        missing(reason)

    def run(*arguments, expect):
        checker = subprocess.Popen(
            [sys.executable, "-m", "tests.harness.faults", *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | {"TMPDIR": str(tmp_path_factory.mktemp("f"))},  # short, for a socket
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            report = checker.communicate()[0]
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(checker.pid, signal.SIGKILL)
            raise
        assert checker.returncode == expect, report
        return report

    return run


def figure(pattern, report):
    return int(re.search(pattern.replace("N", r"([\d,]+)"), report)[1].replace(",", ""))


def test_one_fault_of_each_kind_loses_and_doubles_nothing(check):
    report = check("--faults", len(KINDS), expect=0)
    assert re.findall(r"(?m)^ +1 (.*)$", report) == [kind.name for kind in KINDS]
    for at_stake in ("N are raw", "N folded", "N duplicate batches", "N stale commits", "N runs"):
        assert figure(at_stake, report) > 0, report


@pytest.mark.parametrize(
    ("safeguard", "kind"),
    [
        ("duplicate-dropping", "kill shipper at ship.acknowledged"),
        ("fencing", "pause worker at commit.synced"),
    ],
)
def test_it_fails_without(check, safeguard, kind):
    report = check("--without", safeguard, "--only", kind, "--faults", 4, expect=1)
    assert figure("N faults fired", report) == 4
    assert {"duplicates", "unaccounted", "verify"} <= set(re.findall(r"(?m)^(\w+): ", report))


def test_full_disks_can_be_simulated_where_none_can_be_mounted(check):
    report = check("--no-mounts", "--only", "disk", "--faults", 2, expect=0)
    assert (figure("N faults fired", report), "simulated" in report) == (2, True)
