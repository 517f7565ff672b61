import os
import uuid

import pytest

from gputrail.schemas.store.locations import BucketPath
from tests.pipeline.maintenance.history import History
from tests.support import s3


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with s3.seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        server.make_bucket("traces")
        yield server


@pytest.fixture
def aws(monkeypatch):
    """Sets these variables, and none of the caller's."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)

    def point_at(endpoint):
        for name, value in s3.variables(endpoint).items():
            monkeypatch.setenv(name, value)

    return point_at


@pytest.fixture
def bucket(seaweed, aws, workspace, monkeypatch):
    """The workspace, with its store on S3."""
    aws(seaweed.endpoint)
    workspace.store = BucketPath("traces", f"team/{uuid.uuid4().hex}")
    monkeypatch.setenv("GPUTRAIL_STORE", str(workspace.store))
    return workspace


@pytest.fixture
def relay(seaweed, aws, bucket):
    with s3.Relay(seaweed.port) as relay:
        aws(relay.endpoint)
        yield relay
        relay.shutdown()


@pytest.fixture
def history(bucket, monkeypatch):
    return History(bucket, monkeypatch)
