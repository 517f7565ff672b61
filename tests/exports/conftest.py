import pytest

from tests.cuda.conftest import on_gpu  # noqa: F401
from tests.reports.conftest import Command


@pytest.fixture
def command(capsys):
    return Command(capsys)


@pytest.fixture
def export(command, workspace, tmp_path):
    """Exports all that was recorded to a file of this name, and returns its path."""

    def run(form, name, *flags):
        command("export", form, "-o", tmp_path / name, *flags)
        return tmp_path / name

    return run
