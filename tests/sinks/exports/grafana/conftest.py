import os
import shutil

import pytest

from tests.support.debian import Missing, unpacked
from tests.support.environments import environment


def missing(reason):
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(str(reason))


def from_conda_forge(program, version):
    def commands(folder):
        if not shutil.which("micromamba"):
            missing(f"{program} needs micromamba")
        create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge"]
        return [[*create, "--prefix", folder, f"{program}={version}"]]

    return environment(program, commands) / "bin" / program


@pytest.fixture(scope="session")
def prometheus():
    try:
        return unpacked("prometheus", ["prometheus"], dependencies=False) / "usr/bin/prometheus"
    except Missing as reason:
        return missing(reason)


@pytest.fixture(scope="session")
def promtool():
    """Newer releases of Debian have it in a package of its own."""
    try:
        root = unpacked("prometheus", ["prometheus"], dependencies=False)
        if not (root / "usr/bin/promtool").exists():
            root = unpacked("promtool", ["promtool"], dependencies=False)
    except Missing as reason:
        return missing(reason)
    return root / "usr/bin/promtool"


@pytest.fixture(scope="session")
def jaeger():
    return from_conda_forge("jaeger-all-in-one", "1.31")


@pytest.fixture(scope="session")
def compose():
    return from_conda_forge("docker-compose", "5")
