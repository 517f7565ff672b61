import pickle
import socket

import pytest

from gputrail import ProfilerColor
from gputrail.schemas import native
from gputrail.schemas.config.settings import load_settings
from gputrail.schemas.config.values import parse_bytes
from gputrail.schemas.errors import SettingsError
from gputrail.schemas.store.losses import Loss


def test_colours():
    assert ProfilerColor() == ProfilerColor.CYAN == (0, 255, 255, 255)
    orange = pickle.loads(pickle.dumps(ProfilerColor.ORANGE))
    assert (orange.r, orange.g, orange.b, orange.a) == (255, 165, 0, 255)
    with pytest.raises(ValueError, match="0 to 255"):
        ProfilerColor(256, 0, 0)


def test_each_reason_of_the_recorder_is_described():
    assert set(native.LOSS_REASONS) <= {loss.reason for loss in Loss}


def test_sizes():
    assert [parse_bytes(size) for size in (7, "7B", " 1.5 GiB", "64mb", "2k")] == [
        7,
        7,
        3 << 29,
        64 << 20,
        2048,
    ]


def test_defaults_follow_xdg_and_empty_variables_are_unset(monkeypatch):
    for name in ("GPUTRAIL_STORE", "GPUTRAIL_SPOOL", "GPUTRAIL_KAFKA", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, "")
    monkeypatch.setenv("HOME", "/home/someone"), monkeypatch.setenv("XDG_STATE_HOME", "/state")
    settings = load_settings()
    assert (str(settings.store), str(settings.spool), settings.kafka) == (
        "/home/someone/.local/share/gputrail/store",
        f"/state/gputrail/spool-{socket.gethostname()}",
        None,
    )
    assert load_settings(kafka=" a:1, [::1]:2 b").kafka == "a:1,[::1]:2,b"


@pytest.mark.parametrize(
    ("name", "value", "says"),
    [
        ("SPOOL_BYTES", "nan", "512MB"),
        ("KAFKA", "kafka://host:9092", "host:9092"),
        ("KAFKA_TOPIC", "a b", "GPUTRAIL_KAFKA_TOPIC"),
        ("SPOOL", "s3://bucket", "local folder"),
        ("KAFKA_SECURITY_PROTOCOL", "sasl_ssl", "GPUTRAIL_KAFKA_SASL_PASSWORD"),
        ("KAFKA_SASL_USERNAME", "user", "would ignore it"),
        ("KAFKA_SSL_CAFILE", __file__, "does not encrypt"),
    ],
)
def test_a_bad_setting_names_the_fix(monkeypatch, name, value, says):
    monkeypatch.setenv(f"GPUTRAIL_{name}", value)
    with pytest.raises(SettingsError, match=says):
        load_settings()
