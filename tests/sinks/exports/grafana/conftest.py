import pytest

from tests.support.debian import unpacked
from tests.support.environments import from_conda_forge


@pytest.fixture(scope="session")
def prometheus():
    return unpacked("prometheus", ["prometheus"], dependencies=False) / "usr/bin/prometheus"


@pytest.fixture(scope="session")
def promtool():
    """Newer releases of Debian have it in a package of its own."""
    root = unpacked("prometheus", ["prometheus"], dependencies=False)
    if not (root / "usr/bin/promtool").exists():
        root = unpacked("promtool", ["promtool"], dependencies=False)
    return root / "usr/bin/promtool"


@pytest.fixture(scope="session")
def jaeger():
    return from_conda_forge("jaeger-all-in-one", "jaeger-all-in-one=1.31") / "bin/jaeger-all-in-one"


@pytest.fixture(scope="session")
def compose():
    return from_conda_forge("docker-compose", "docker-compose=5") / "bin/docker-compose"
