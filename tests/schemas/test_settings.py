import pytest

from gputrail.schemas.config.settings import load_settings, variable_of
from gputrail.schemas.errors import SettingsError


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("quiet", " Yes", True),
        ("quiet", "off", False),
        ("event_budget", "20_000", 20_000),
        ("commit_seconds", "0.5", 0.5),
        ("query_bytes", "1.5GB", 3 << 29),
        ("kafka_sasl_mechanism", "scram-sha-256", "SCRAM-SHA-256"),
        ("kafka_topic", "", "otlp_spans"),
    ],
)
def test_a_variable_is_read_as_people_write_it(name, text, value, monkeypatch):
    monkeypatch.setenv(variable_of(name), text)
    assert getattr(load_settings(), name) == value


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("quiet", "maybe", "write 1 or 0"),
        ("event_budget", "1.5", "a whole number from 0 to 1,000,000,000"),
        ("http_port", "inf", "a whole number from 0 to 65,535"),
        ("commit_seconds", "nan", "seconds from 0.001 to 240"),
        ("query_bytes", "1MB", "128MB or more"),
        ("kafka_topic", "a b", "letters, digits"),
        ("cupti", "/no/such/file", "names no file"),
    ],
)
def test_a_bad_variable_is_named_unless_a_flag_overrides_it(name, text, advice, monkeypatch):
    good = getattr(load_settings(), name)
    monkeypatch.setenv(variable_of(name), text)
    with pytest.raises(SettingsError, match=f"{variable_of(name)} cannot be used: .*{advice}"):
        load_settings()
    if good is not None:
        assert getattr(load_settings(**{name: good}), name) == good
