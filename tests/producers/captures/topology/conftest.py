import pytest

from tests.producers.captures.topology.serving import Serving
from tests.support.network import own_network
from tests.support.nsight import Nsight
from tests.support.torch_env import torch_python


@pytest.fixture
def serving(workspace):
    made = Serving(workspace)
    yield made
    made.clean_up()


@pytest.fixture
def python(request):
    """For an engine whose traces are torch.profiler's, the Python that has it."""
    return torch_python() if request.param == "torch" else None


@pytest.fixture
def nsight(workspace):
    return Nsight(workspace, own_network())
