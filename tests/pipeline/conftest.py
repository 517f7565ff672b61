from contextlib import closing

import pytest
from kafka import KafkaAdminClient


@pytest.fixture
def admin(broker):
    with closing(KafkaAdminClient(bootstrap_servers=broker.address())) as client:
        yield client


@pytest.fixture(params=["spool", "kafka"])
def space(request, workspace):
    """Each way to the store in turn."""
    return request.getfixturevalue("kafka") if request.param == "kafka" else workspace
