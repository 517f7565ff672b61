from tests.producers.frameworks.conftest import (  # noqa: F401
    newest_torch_server,
    torch,
    torch_server,
)
