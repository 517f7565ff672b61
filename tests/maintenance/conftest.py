import pytest

from tests.maintenance.history import History


@pytest.fixture
def history(workspace, monkeypatch):
    return History(workspace, monkeypatch)
