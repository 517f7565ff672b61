"""The settings of the commands. Each is declared here once, as both a flag and a variable."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FilePath,
    PlainSerializer,
    PlainValidator,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from gputrail.schemas import native
from gputrail.schemas.config.retention import NEW_STORE, parse_age_ns, parse_cap_bytes
from gputrail.schemas.errors import SettingsError
from gputrail.schemas.store.locations import Location, local_folder, parse_location

_PREFIX = "GPUTRAIL_"


def data_folder() -> Path:
    data = os.environ.get("XDG_DATA_HOME", "")
    return Path(data if os.path.isabs(data) else os.path.expanduser("~/.local/share"), "gputrail")


def _default_store() -> Path:
    return data_folder() / "store"


def parse_bytes(size: object) -> int:
    """Read a size as a recording process does, such as 1048576, "512MB" or "1.5 GiB"."""
    count = native.parse_bytes(str(size))
    if count is None:
        raise ValueError(f"{size!r} is not a size; write it like 1048576, 512MB or 2GB")
    return count


def _source_list(sources: str) -> str:
    names = sources.lower().replace(",", " ").split()
    for name in names:
        if name not in native.OPTIONAL_SOURCES:
            raise ValueError(f"{name!r} is none of {', '.join(native.OPTIONAL_SOURCES)}")
    return ",".join(names)


def _slow_rules(rules: str) -> str:
    native.check_slow_rules(rules)
    return rules


def _age(age: str) -> str:
    parse_age_ns(age)
    return age.strip().lower()


def _cap(size: str) -> str:
    parse_cap_bytes(size)
    return size.strip()


def _retention(name: str, meaning: str) -> Any:
    return Field(
        None, description=f"{meaning} The store remembers it; at first, {NEW_STORE[name]}."
    )


def _server_list(servers: str) -> str:
    if re.search("[@/?=]", servers):  # not repeated, as a login may be in it
        raise ValueError(
            "write it like host:9092, not as a URL; a login goes in GPUTRAIL_KAFKA_SASL_USERNAME "
            "and GPUTRAIL_KAFKA_SASL_PASSWORD"
        )
    addresses = servers.replace(",", " ").split()
    for address in addresses:
        host, colon, port = address.rpartition("]")[2].partition(":")
        named = bool(host) or address.startswith("[")
        if not named or (colon and not (port.isdecimal() and 0 < int(port) < 65536)):
            raise ValueError(f"{address!r} is not a broker's address; write it like host:9092")
    if not addresses:
        raise ValueError("it names no broker; write it like host:9092")
    return ",".join(addresses)


def _host_list(hosts: str) -> str:
    if re.search("[@?=]", hosts):  # not repeated, as a login may be in it
        raise ValueError("it must be hosts' names, not URLs; write it like gpu.example.com")
    names = hosts.lower().replace(",", " ").split()
    for name in names:
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError(f"{name!r} is not a host's name; write it like gpu.example.com")
    return ",".join(name.removesuffix(".") for name in names)


Folder = Annotated[Path, BeforeValidator(local_folder)]
_Store = Annotated[Location, NoDecode, PlainValidator(parse_location), PlainSerializer(str)]
Size = Annotated[int, BeforeValidator(parse_bytes)]
_Age = Annotated[str, AfterValidator(_age)]
_Upper = BeforeValidator(lambda text: str(text).strip().upper())


def flag_of(setting: str) -> str:
    return "--" + setting.removeprefix("http_").replace("_", "-")


def variable_of(setting: str) -> str:
    return _PREFIX + setting.upper()


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=_PREFIX, env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    store: _Store = Field(
        default_factory=_default_store,
        description="A folder or s3://bucket/prefix. By default gputrail/store in XDG_DATA_HOME.",
    )
    spool: Folder = Field(
        default_factory=lambda: Path(native.default_spool()),
        description="The spool's folder. By default gputrail/spool-<host> under XDG_STATE_HOME.",
    )
    commit_seconds: float = Field(
        5.0, gt=0, le=240, description="How often a running ingest commits to the store."
    )
    keep_spans: _Age | None = _retention(
        "keep_spans", "How long raw spans are kept, such as 12h, 90d, 2y or forever."
    )
    keep_windows: _Age | None = _retention(
        "keep_windows", "How long totals keep their 10-second windows, before they go by the hour."
    )
    keep_rollups: _Age | None = _retention("keep_rollups", "How long totals are kept.")
    store_bytes: Annotated[str, AfterValidator(_cap)] | None = _retention(
        "store_bytes",
        "The store's size past which the oldest raw spans go, and totals last. With none, its "
        "disk is not watched either.",
    )

    spool_bytes: Size = Field(
        native.DEFAULT_SPOOL_BYTES,
        description="The spool's limit. From half of it, only the newest executions stay raw.",
    )
    event_budget: int = Field(
        native.DEFAULT_EVENT_BUDGET,
        ge=0,
        le=10**9,
        description="The executions a second that a process keeps raw; 0 is no limit.",
    )
    trigger: Annotated[str, AfterValidator(_slow_rules)] | None = Field(
        None, description="Slow steps or ranges that trigger a capture: 'step>3x,decode>250ms'."
    )
    trigger_seconds: float = Field(
        native.DEFAULT_TRIGGER_SECONDS,
        ge=0,
        le=10**6,
        description="The time between triggered captures, after the first three; 0 is no limit.",
    )
    stall_seconds: float = Field(
        native.DEFAULT_STALL_SECONDS,
        ge=0,
        le=10**6,
        description="The shortest time with no new step that is reported as a stall; 0 is never.",
    )
    ring_bytes: Size = Field(
        native.DEFAULT_RING_BYTES,
        description="The most memory for one process's rings: a power of two from 1MB to 1GB.",
    )
    ring_dir: str | None = Field(
        None,
        description="The folder for ring files, or 'spool'. By default /dev/shm if it has room.",
    )
    disable: Annotated[str, AfterValidator(_source_list)] | None = Field(
        None,
        description=f"Sources to leave off, with commas: {', '.join(native.OPTIONAL_SOURCES)}.",
    )
    otel: bool = Field(
        False, description="Have `run` store the spans of the job's own OpenTelemetry providers."
    )
    quiet: bool = Field(
        False, description="Have `run` print neither hangs nor its closing summary."
    )
    summary_seconds: float = Field(
        5.0, gt=0, le=25, description="The longest that `run` spends on that summary."
    )
    cache_misses: bool = Field(False, description="Count each range's cache misses on the CPU.")
    graph_kernels: bool = Field(
        False, description="Trace the kernels inside CUDA graphs, not each replay as a whole."
    )
    force_kernels: bool = Field(
        False,
        description="Trace kernels where CUPTI can harm the job: under MPS before Hopper, and "
        "after torch.profiler in a program with CUDA graphs.",
    )
    cupti: Annotated[FilePath, AfterValidator(Path.absolute)] | None = Field(
        None, description="The libcupti to load, if the program has loaded none itself."
    )

    comm_kernels: str | None = Field(
        None, description="A regular expression for more kernels to count as communication."
    )
    compute_kernels: str | None = Field(
        None, description="A regular expression for kernels never to count as communication."
    )

    http_bind: str = Field("127.0.0.1", description="The address that `serve` listens on.")
    http_port: int = Field(
        4318, ge=0, lt=65536, description="The port of `serve`; 0 takes a free one."
    )
    http_token: SecretStr | None = Field(
        None,
        description="What clients must send, as a bearer token or a password. By default `serve` "
        "makes one, which its own user does not need.",
    )
    http_allowed_hosts: Annotated[str, AfterValidator(_host_list)] | None = Field(
        None, description="More names by which clients reach `serve`, with commas."
    )
    http_body_bytes: Size = Field(32 << 20, description="The largest OTLP request, unpacked.")
    http_query_rows: int = Field(100_000, ge=1, lt=10**12, description="The most rows of /api/sql.")
    http_query_bytes: Size = Field(1 << 30, description="The most memory for a query of /api/sql.")
    http_query_seconds: float = Field(
        30.0, gt=0, le=3600, description="The longest that a request's queries may take."
    )
    http_metric_names: int = Field(
        200,
        ge=0,
        le=5000,
        description="How many nodes of each version of a service get their own series in /metrics.",
    )

    kafka: Annotated[str, AfterValidator(_server_list)] | None = Field(
        None, description="Kafka's bootstrap servers, as host:port,host:port. Unset: no Kafka."
    )
    kafka_topic: str = Field(
        "otlp_spans", pattern=r"^[A-Za-z0-9_.-]{1,249}$", description="The topic."
    )
    kafka_control_topic: str | None = Field(
        None,
        pattern=r"^[A-Za-z0-9_.-]{1,249}$",
        description="The topic for captures, or 'off'. By default the topic's name and _control.",
    )
    kafka_group: str | None = Field(
        None, description="The consumer group. By default each store has its own."
    )
    kafka_partitions: int = Field(
        12, ge=1, description="The number of partitions, if gputrail has to create the topic."
    )
    kafka_replication: int | None = Field(
        None,
        ge=1,
        description="Its replication factor. By default 3, or as many as there are brokers.",
    )
    kafka_retention_bytes: Size = Field(
        100 << 30, description="The most that a replica of it keeps, over all partitions."
    )
    kafka_deadline_seconds: float = Field(
        25.0, ge=0, le=86400, description="How long a shipper that is told to stop keeps trying."
    )
    kafka_timeout_seconds: float = Field(
        10.0, ge=1, le=240, description="How long to wait for a broker."
    )
    kafka_security_protocol: Annotated[
        Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"], _Upper
    ] = Field("PLAINTEXT", description="PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL.")
    kafka_ssl_cafile: FilePath | None = Field(
        None,
        description="The authority that signs the brokers' certificates. By default the system's.",
    )
    kafka_ssl_certfile: FilePath | None = Field(None, description="A client certificate, as PEM.")
    kafka_ssl_keyfile: FilePath | None = Field(None, description="Its private key, as PEM.")
    kafka_ssl_password: SecretStr | None = Field(None, description="That key's password.")
    kafka_sasl_mechanism: Annotated[Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"], _Upper] = (
        Field("PLAIN", description="PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512.")
    )
    kafka_sasl_username: str | None = Field(None, description="The SASL user.")
    kafka_sasl_password: SecretStr | None = Field(None, description="That user's password.")

    @property
    def names_a_store(self) -> bool:
        return "store" in self.model_fields_set

    @property
    def control_topic(self) -> str | None:
        """The topic for capture requests, or None if there is none."""
        name = self.kafka_control_topic or f"{self.kafka_topic[:241]}_control"
        return None if self.kafka is None or name.lower() == "off" else name

    @model_validator(mode="after")
    def _topics_differ(self) -> Self:
        if self.kafka_control_topic == self.kafka_topic:
            raise ValueError(
                f"{variable_of('kafka_control_topic')} names the spans' topic; give it another"
            )
        return self

    @model_validator(mode="after")
    def _security_is_consistent(self) -> Self:
        protocol = self.kafka_security_protocol
        fix = f"set {variable_of('kafka_security_protocol')} to"
        if protocol.startswith("SASL") and not (
            self.kafka_sasl_username and self.kafka_sasl_password
        ):
            user, password = map(variable_of, ["kafka_sasl_username", "kafka_sasl_password"])
            raise ValueError(f"{protocol} needs both {user} and {password}")
        if self.kafka_sasl_username and not protocol.startswith("SASL"):
            raise ValueError(f"a SASL user is set but {protocol} would ignore it; {fix} SASL_SSL")
        if (self.kafka_ssl_cafile or self.kafka_ssl_certfile) and not protocol.endswith("SSL"):
            raise ValueError(f"a certificate is set but {protocol} does not encrypt; {fix} SSL")
        return self


# A recording process reads these settings for itself, in native/recorder/session/settings.cpp.
RECORDER_SETTINGS = (
    "spool",
    "spool_bytes",
    "event_budget",
    "trigger",
    "trigger_seconds",
    "stall_seconds",
    "ring_bytes",
    "ring_dir",
    "disable",
    "cache_misses",
    "graph_kernels",
    "force_kernels",
    "cupti",
)


def variables_for_recorder(settings: Settings) -> dict[str, str]:
    values = {name: getattr(settings, name) for name in RECORDER_SETTINGS}
    return {
        variable_of(name): str(value)
        for name, value in values.items()
        if value not in (None, "") and value is not False
    }


def is_secret(setting: str) -> bool:
    """Secrets have no flag, since any user of the host can read a command line."""
    return Settings.model_fields[setting].annotation == SecretStr | None


def default_of(setting: str) -> str | None:
    """A setting's default as a user would write it, if it is a constant."""
    default = Settings.model_fields[setting].default
    if setting.endswith("_bytes") and default is not None:
        return f"{default >> 30}GB" if default >> 30 else f"{default >> 20}MB"
    if isinstance(default, int | float) and not isinstance(default, bool):
        return f"{default:g}"
    return default if isinstance(default, str) else None


def load_settings(**given: Any) -> Settings:
    """The settings from the environment, overridden by those given that are not None."""
    try:
        return Settings(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            raise SettingsError(reason) from None
        name = str(problem["loc"][0])
        reason = {"bool_parsing": "write 1 or 0"}.get(problem["type"], reason)
        source = flag_of(name) if given.get(name) is not None else variable_of(name)
        raise SettingsError(f"{source} cannot be used: {reason}") from None
