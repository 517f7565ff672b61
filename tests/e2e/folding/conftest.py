import shutil

import pytest

from tests.e2e.folding import jobs
from tests.sinks.exports.conftest import export  # noqa: F401


@pytest.fixture
def stored(workspace, tmp_path_factory):
    """The workspace, with the services of jobs.store_all(), which are recorded once."""
    kept = tmp_path_factory.getbasetemp() / "folded-jobs"
    if kept.exists():
        shutil.copytree(kept, workspace.store)
    else:
        jobs.store_all(workspace)
        shutil.copytree(workspace.store, kept)
    return workspace
