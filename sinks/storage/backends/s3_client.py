"""Reaching S3: the settings that both clients get, and errors that a person can act on."""

import errno
import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from urllib.parse import urlsplit

from obstore import exceptions
from obstore.store import S3Store

from gputrail.schemas.errors import SettingsError

_RETRIES = 6
_RETRY_SECONDS = 30

# A download may take any time, as long as it is never silent for this long. The client cannot see
# an upload's progress, so to it the whole of an upload is silence.
SILENCE_SECONDS = 30.0
_NO_LIMIT = timedelta(days=7)

# delta-rs has only a limit for a whole request. Its largest are the log's checkpoints.
_LOG_REQUEST_SECONDS = 120

# These answers of 400 to 499 may be different next time.
_TRANSIENT_STATUSES = "408", "409", "412", "429", "499"
_TRANSIENT_CODES = "RequestTimeout", "IncompleteBody", "BadDigest"

_KEYS = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
_ENDPOINTS = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"
_OTHER_LOGINS = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_SKIP_SIGNATURE",
)


def _variable(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def _endpoint() -> str | None:
    if (text := _variable(*_ENDPOINTS)) is None:
        return None
    try:
        url = urlsplit(text)
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"[^\w.:/\[\]-]", text, re.ASCII):
        raise SettingsError(
            "AWS_ENDPOINT_URL cannot be used: write it like https://s3.example.com:9000, with no "
            "user or password."
        )
    return text.rstrip("/")


def _options() -> dict[str, str]:
    """Returns the options for obstore and delta-rs, which read the other variables themselves."""
    endpoint, (key, secret) = _endpoint(), map(_variable, _KEYS)
    region = _variable("AWS_REGION", "AWS_DEFAULT_REGION") or (endpoint and "us-east-1")
    if not region:
        raise SettingsError("a store on S3 needs its bucket's region. Set AWS_REGION.")
    # With none of these a client asks EC2's metadata service, which is slow to be found missing.
    is_ec2_disabled = (_variable("AWS_EC2_METADATA_DISABLED") or "").lower() == "true"
    is_aws = endpoint is None or ".amazonaws.com" in endpoint
    has_login = _variable(*_OTHER_LOGINS) or (is_aws and not is_ec2_disabled)
    if bool(key) != bool(secret) or not (key or has_login):
        raise SettingsError(f"a store on S3 needs keys. Set both {' and '.join(_KEYS)}.")
    options = {
        "aws_region": region,
        "aws_endpoint": endpoint,
        "aws_access_key_id": key,
        "aws_secret_access_key": secret,
        "aws_session_token": _variable("AWS_SESSION_TOKEN"),
        "aws_conditional_put": "etag",
    }
    given = {name: value for name, value in options.items() if value}
    if not all(re.fullmatch("[!-~]+", value) for value in given.values()):  # Rust would panic
        raise SettingsError("an AWS_ variable has a space, or a character that is not ASCII.")
    return given


def _allows_http(options: dict[str, str]) -> bool:
    return options.get("aws_endpoint", "").startswith("http:")


def delta_options() -> dict[str, str]:
    options = _options()
    retries = {"max_retries": str(_RETRIES), "retry_timeout": f"{_RETRY_SECONDS}s"}
    options |= retries | {"timeout": f"{_LOG_REQUEST_SECONDS}s"}
    return options | ({"allow_http": "true"} if _allows_http(options) else {})


def client(bucket: str, extra_seconds: float = 0) -> S3Store:
    """Returns a client whose requests fail after `SILENCE_SECONDS + extra_seconds` of silence."""
    return _client(bucket, tuple(_options().items()), SILENCE_SECONDS + extra_seconds)


@functools.lru_cache(maxsize=8)  # so that its connections are reused
def _client(bucket: str, given: tuple[tuple[str, str], ...], silence_seconds: float) -> S3Store:
    options = dict(given)
    try:
        return S3Store(
            bucket,
            config=options,  # type: ignore[arg-type]
            client_options={
                "allow_http": _allows_http(options),
                "read_timeout": timedelta(seconds=silence_seconds),
                "timeout": _NO_LIMIT,
            },
            retry_config={
                "max_retries": _RETRIES,
                "retry_timeout": timedelta(seconds=_RETRY_SECONDS),
            },
        )
    except (exceptions.BaseError, ValueError) as error:
        raise SettingsError(f"an AWS_ variable cannot be used ({_first_line(error)}).") from None


@contextmanager
def as_os_errors() -> Iterator[None]:
    """Turns obstore's errors into OSErrors with a number, so none is taken for a damaged file."""
    try:
        yield
    except exceptions.AlreadyExistsError as error:
        raise FileExistsError(errno.EEXIST, "it exists already") from error
    except (exceptions.BaseError, FileNotFoundError) as error:
        if isinstance(error, FileNotFoundError) and "<Code>NoSuchBucket" not in str(error):
            raise FileNotFoundError(errno.ENOENT, "it is missing") from error
        raise os_error(str(error), _first_line(error)) from error


def os_error(message: str, otherwise: str) -> OSError:
    """Explains a message of obstore or delta-rs. A PermissionError is one that no wait will end.

    The number is always EIO, by which readers tell the server's failure from a file's or a query's.
    """
    message = re.sub(r"\s*↳\s*", ": ", message)  # delta-rs starts a new line at each colon
    why = _explain(message) or otherwise
    if _is_refusal(message):
        return PermissionError(errno.EIO, why)
    if re.search("timed out|TimedOut", message):
        return TimeoutError(errno.EIO, why)
    return OSError(errno.EIO, why)


def _code_in(message: str) -> str | None:
    return found[1] if (found := re.search(r"<Code>(\w+)</Code>", message)) else None


def _is_refusal(message: str) -> bool:
    code = _code_in(message)
    if code == "NoSuchBucket" or re.search("redirect without|peer certificate", message):
        return True
    status = re.search(r"status code: (4\d\d)", message)
    if status is None or status[1] == "404":  # another process may have deleted a file meanwhile
        return False
    return status[1] not in _TRANSIENT_STATUSES and code not in _TRANSIENT_CODES


def _explain(message: str) -> str | None:
    """Says in our own words what failed. A server's may repeat the request's key and token.

    Each phrase has a space, so that no part of a path is taken for it.
    """
    server, code = _endpoint() or "S3", _code_in(message)
    if code == "NoSuchBucket":
        return f"{server} has no such bucket"
    if code == "NoSuchKey":
        return None
    if re.search(r"status code: 40[13]", message):
        with_code = f" with {code}" if code else ""
        return f"{server} refused access{with_code}; check the keys and policy"
    if "redirect without" in message or code == "AuthorizationHeaderMalformed":
        return "the bucket is in another region; check AWS_REGION"
    if "peer certificate" in message:
        return f"the certificate of {server} is not trusted; name its authority in SSL_CERT_FILE"
    if re.search("error sending request|timed out|body error", message):
        return f"{server} does not answer"
    if found := re.search(r"status code: (5\d\d|4(?!04)\d\d)", message):
        code = code or found[1]
    return code and f"{server} answered {code}"


def _first_line(error: Exception) -> str:
    return re.split("[\n<]", str(error))[0].strip()[:300]
