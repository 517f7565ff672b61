"""Reaching Kafka: the clients' settings, connecting, and errors that say what to do."""

import logging
import ssl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from kafka import KafkaProducer, errors
from kafka.net.compat import KafkaNetClient

from gputrail.schemas.config.settings import Settings
from gputrail.schemas.errors import BrokerError, SettingsError

_MOST_TRIES = 3


def client_options(settings: Settings) -> dict[str, Any]:
    """Returns the options that the producer, the consumer and the admin client share."""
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
        options["sasl_plain_password"] = settings.kafka_sasl_password.text
    return options


def connect(client: Callable[..., Any], settings: Settings, **options: Any) -> Any:
    """Make a producer, a consumer or an admin client.

    Each asks a server at random, and gives all its time to one that is silent, as a host with no
    power is. So the time is shared between tries, and each server is left out of one.
    """
    options = client_options(settings) | options
    servers = options["bootstrap_servers"]
    tries = min(len(servers), _MOST_TRIES)
    options["bootstrap_timeout_ms"] //= tries
    for number in range(tries - 1):
        rest = [server for at, server in enumerate(servers) if at % tries != number + 1]
        with suppress(errors.KafkaTimeoutError):
            return _connect_once(client, options | {"bootstrap_servers": rest})
    rest = [server for at, server in enumerate(servers) if at % tries != 0] or servers
    return _connect_once(client, options | {"bootstrap_servers": rest})


def _connect_once(client: Callable[..., Any], options: dict[str, Any]) -> Any:
    """A client that fails to connect would leave its thread and sockets behind."""
    with ExitStack() as on_failure:

        def network(**configs: Any) -> KafkaNetClient:
            made = KafkaNetClient(**configs)
            on_failure.callback(made.close)
            return made

        connected = client(**options, kafka_client=network)
        on_failure.pop_all()
    return connected


def _tls_context(settings: Settings) -> ssl.SSLContext:
    password = settings.kafka_ssl_password
    try:
        context = ssl.create_default_context(cafile=settings.kafka_ssl_cafile)
        if settings.kafka_ssl_certfile:
            context.load_cert_chain(
                settings.kafka_ssl_certfile,
                settings.kafka_ssl_keyfile,
                password.text if password else "",  # None would prompt for one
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
    if isinstance(error, errors.InvalidReplicationFactorError):
        return (
            f"{where} has too few brokers for the replicas of {settings.kafka_topic!r}. Start "
            "more, or unset GPUTRAIL_KAFKA_REPLICATION."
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
