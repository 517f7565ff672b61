import os
import subprocess
from pathlib import Path

import pytest

from tests.support.debian import Missing
from tests.support.network import own_network
from tests.support.nsight import Nsight
from tests.support.renderdoc import RenderDoc


def real(tool, workspace):
    try:
        return tool(workspace, own_network())
    except Missing as reason:
        return (pytest.fail if os.environ.get("CI") else pytest.skip)(str(reason))


@pytest.fixture
def renderdoc(workspace):
    return real(RenderDoc, workspace)


@pytest.fixture
def nsight(workspace):
    return real(Nsight, workspace)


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
