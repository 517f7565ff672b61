import subprocess
from pathlib import Path

import pytest

from tests.support.network import own_network
from tests.support.nsight import Nsight
from tests.support.renderdoc import RenderDoc


@pytest.fixture
def renderdoc(workspace):
    return RenderDoc(workspace, own_network())


@pytest.fixture
def nsight(workspace):
    return Nsight(workspace, own_network())


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """Builds one of this folder's C files into a library, and returns its path."""
    folder = tmp_path_factory.mktemp("libraries")

    def build(source, name):
        if not (library := folder / name).exists():
            flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", f"-Wl,-soname,{name}"]
            source = Path(__file__).with_name(source)
            subprocess.run(["cc", *flags, "-o", library, source], check=True)
        return str(library)

    return build
