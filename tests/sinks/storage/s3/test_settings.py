"""What is refused before any server is asked."""

from pathlib import Path

import pytest

from gputrail.schemas.config.settings import load_settings
from gputrail.schemas.errors import SettingsError
from gputrail.schemas.store.locations import BucketPath
from gputrail.sinks.storage.backends import s3_client


@pytest.mark.parametrize("text", ["s3://b1/a/team=x", " S3://b1/a/team=x/\r\n"])
def test_a_url_is_read_as_people_write_it(text, monkeypatch):
    monkeypatch.setenv("GPUTRAIL_STORE", text)
    assert load_settings().store == BucketPath("b1", "a/team=x")
    assert load_settings(store=load_settings().store) == load_settings()


@pytest.mark.parametrize(
    ("store", "said"),
    [
        ("gs://bucket/a", "local folder or s3://"),
        ("s3:///a", "names no bucket"),
        ("s3://key:hunter2@host/a", "names no bucket"),
        ("s3://bucket/a b", "only letters"),
        ("s3://bucket/a/../b", "only letters"),
        ("s3://bucket/a//b", "only letters"),
        (Path("s3://bucket/a"), "not a Path"),
    ],
)
def test_a_url_that_cannot_work_is_refused(store, said):
    with pytest.raises(SettingsError, match=said) as caught:
        load_settings(store=store)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"AWS_SECRET_ACCESS_KEY": ""}, "needs keys"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "needs keys"),
        ({"AWS_ENDPOINT_URL": "", "AWS_REGION": ""}, "Set AWS_REGION"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1:9000"}, "write it like"),
        ({"AWS_ENDPOINT_URL": "http://user:hunter2@127.0.0.1"}, "no user or password"),
        ({"AWS_ACCESS_KEY_ID": "hunter2\n2"}, "has a space"),
    ],
)
def test_variables_that_cannot_work_are_refused(aws, workspace, monkeypatch, variables, said):
    aws(f"http://{workspace.dead_address()}")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SettingsError, match=said) as caught:
        s3_client.delta_options()
    assert "hunter2" not in str(caught.value)
