import pytest

from tests.pipeline.maintenance.history import History


@pytest.fixture
def history(workspace, monkeypatch):
    return History(workspace, monkeypatch)
