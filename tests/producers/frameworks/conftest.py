import pytest

from tests.support.environments import link_gputrail
from tests.support.torch_env import Torch, TorchServer


@pytest.fixture(scope="session")
def torch_server(tmp_path_factory):
    server = TorchServer(link_gputrail(tmp_path_factory.mktemp("torch")))
    yield server
    server.stop()


@pytest.fixture
def torch(torch_server, workspace):
    return Torch(torch_server, workspace)
