"""Reaching Kafka: the clients' settings, the topic, and errors that say what to do."""

import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from kafka import KafkaAdminClient, KafkaProducer, errors

from gputrail.schemas.errors import BrokerError, SettingsError
from gputrail.schemas.settings import Settings

log = logging.getLogger(__name__)


def client_options(settings: Settings) -> dict[str, Any]:
    """What the producer, the consumer and the admin client all take."""
    if settings.kafka is None:
        raise SettingsError("no broker is set. Give --kafka host:9092, or set GPUTRAIL_KAFKA.")
    timeout_ms = int(settings.kafka_timeout_seconds * 1000)
    options: dict[str, Any] = {
        "bootstrap_servers": settings.kafka.split(","),
        "client_id": "gputrail",
        "bootstrap_timeout_ms": timeout_ms,
        "request_timeout_ms": timeout_ms,
        "reconnect_backoff_max_ms": 2000,
        "security_protocol": settings.kafka_security_protocol,
    }
    if settings.kafka_security_protocol.endswith("SSL"):
        options["ssl_context"] = _tls_context(settings)
    if settings.kafka_sasl_password and settings.kafka_security_protocol.startswith("SASL"):
        # At its debug level the client logs its settings and the bytes of a login.
        client_log = logging.getLogger("kafka")
        client_log.setLevel(max(client_log.getEffectiveLevel(), logging.INFO))
        options["sasl_mechanism"] = settings.kafka_sasl_mechanism
        options["sasl_plain_username"] = settings.kafka_sasl_username
        options["sasl_plain_password"] = settings.kafka_sasl_password.get_secret_value()
    return options


def _tls_context(settings: Settings) -> ssl.SSLContext:
    password = settings.kafka_ssl_password
    try:
        context = ssl.create_default_context(cafile=settings.kafka_ssl_cafile)
        if settings.kafka_ssl_certfile:
            context.load_cert_chain(
                settings.kafka_ssl_certfile,
                settings.kafka_ssl_keyfile,
                password.get_secret_value() if password else "",  # None would prompt for one
            )
    except OSError as error:
        raise SettingsError(
            f"cannot load the TLS files for Kafka ({error}). They must be PEM, and an encrypted "
            "key needs GPUTRAIL_KAFKA_SSL_PASSWORD."
        ) from error
    return context


def abandon(producer: KafkaProducer) -> None:
    """Close it now, and drop what the broker has not acknowledged."""
    # close() begins with flush(), whose timeout would leave its thread, sockets and buffers behind.
    producer.flush = lambda *_: None
    with suppress(errors.KafkaError):
        producer.close(timeout=0)


@contextmanager
def broker_errors(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (errors.KafkaError, ssl.SSLError, ConnectionError, TimeoutError) as error:
        raise BrokerError(_explain(settings, error)) from error


def _explain(settings: Settings, error: Exception) -> str:
    where = f"Kafka at {settings.kafka}"
    name = type(error).__name__
    if "Authentication" in name or "Sasl" in name:
        return f"{where} refused the login ({name}). Check the GPUTRAIL_KAFKA_SASL_* settings."
    if "Authorization" in name:
        return (
            f"{where} denied access ({name}). Grant this user the topic "
            f"{settings.kafka_topic!r} and, to ingest, its consumer group."
        )
    unreadable = errors.UnsupportedCodecError, errors.CorruptRecordError
    if isinstance(error, unreadable):
        return (
            f"{where} gave a message that cannot be unpacked ({error}). Check its sender and disks."
        )
    # The client reports several such refusals at once as an InvalidRecordError.
    if name.startswith("Invalid") and "timestamp" in f"{name} {error}".lower():
        return (
            f"{where} refused a batch because this host's clock is far from its own. Set the "
            f"clock, or give {settings.kafka_topic!r} message.timestamp.type=LogAppendTime."
        )
    if isinstance(error, errors.BrokerResponseError):
        return f"{where} refused a request on {settings.kafka_topic!r}: {error}"
    protocol = settings.kafka_security_protocol
    secure = "" if protocol == "PLAINTEXT" else ", that its certificate and our login are right,"
    return (
        f"cannot reach {where} ({name}). Check that a broker is running there{secure} and that it "
        f"speaks {protocol}; the address comes from --kafka or GPUTRAIL_KAFKA."
    )


@dataclass(frozen=True)
class Topic:
    id: str  # new when a topic is deleted and made again, and its offsets start over
    partitions: list[int]


class Admin:
    """Each call blocks for up to the timeout, and raises kafka-python's errors."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client = KafkaAdminClient(**client_options(settings))

    def topic(self) -> Topic:
        """The topic as it is now. It is created if it is missing."""
        name = self._settings.kafka_topic
        (found,) = self._client.describe_topics([name])
        if found["error_code"] == errors.UnknownTopicOrPartitionError.errno:
            wanted = {
                "num_partitions": self._settings.kafka_partitions,
                "replication_factor": self._settings.kafka_replication or -1,
                # By its sender's clock, a batch could be refused, or be past retention on arrival.
                "configs": {"message.timestamp.type": "LogAppendTime"},
            }
            with suppress(errors.TopicAlreadyExistsError):
                self._client.create_topics({name: wanted})
                log.info("created the topic %s", name)
            self._client.wait_for_topics([name], int(self._settings.kafka_timeout_seconds * 1000))
            (found,) = self._client.describe_topics([name])
        if found["error_code"]:
            raise errors.for_code(found["error_code"])()
        partitions = [partition["partition_index"] for partition in found["partitions"]]
        return Topic(str(found.get("topic_id") or name), sorted(partitions))

    def close(self) -> None:
        self._client.close()
