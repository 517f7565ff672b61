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
        is_sound = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or re.search(r"[^\w.:/\[\]-]", text, re.ASCII):
        raise SettingsError(
            "AWS_ENDPOINT_URL cannot be used: write it like https://s3.example.com:9000, with no "
            "user or password."
        )
    return text.rstrip("/")


def _options() -> dict[str, str]:
    """Both clients read the other AWS_ variables themselves."""
    endpoint, (key, secret) = _endpoint(), map(_variable, _KEYS)
    region = _variable("AWS_REGION", "AWS_DEFAULT_REGION") or (endpoint and "us-east-1")
    if not region:
        raise SettingsError("a store on S3 needs its bucket's region. Set AWS_REGION.")
    # With none of these a client asks EC2's metadata service, which is slow to be found missing.
    is_ec2_out = (_variable("AWS_EC2_METADATA_DISABLED") or "").lower() == "true"
    is_aws = endpoint is None or ".amazonaws.com" in endpoint
    has_login = _variable(*_OTHER_LOGINS) or (is_aws and not is_ec2_out)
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
    return options | retries | ({"allow_http": "true"} if _allows_http(options) else {})


def client(bucket: str) -> S3Store:
    return _client(bucket, tuple(_options().items()))


@functools.lru_cache(maxsize=8)  # for its connections
def _client(bucket: str, given: tuple[tuple[str, str], ...]) -> S3Store:
    options = dict(given)
    try:
        return S3Store(
            bucket,
            config=options,  # type: ignore[arg-type]
            client_options={"allow_http": _allows_http(options)},
            retry_config={
                "max_retries": _RETRIES,
                "retry_timeout": timedelta(seconds=_RETRY_SECONDS),
            },
        )
    except (exceptions.BaseError, ValueError) as error:
        raise SettingsError(f"an AWS_ variable cannot be used ({_first_line(error)}).") from None


@contextmanager
def as_os_errors() -> Iterator[None]:
    """Each has a number, so that none is taken for damage to a file."""
    try:
        yield
    except exceptions.AlreadyExistsError as error:
        raise FileExistsError(errno.EEXIST, "it exists already") from error
    except (exceptions.BaseError, FileNotFoundError) as error:
        if isinstance(error, FileNotFoundError) and "<Code>NoSuchBucket" not in str(error):
            raise FileNotFoundError(errno.ENOENT, "it is missing") from error
        raise OSError(errno.EIO, explain(str(error)) or _first_line(error)) from error


def explain(message: str) -> str | None:
    """In our own words. A server's may repeat the request, with its key and session token.

    Each phrase has a space, so that no part of a path is taken for it.
    """
    server = _endpoint() or "S3"
    code = found[1] if (found := re.search(r"<Code>(\w+)</Code>", message)) else None
    if code == "NoSuchBucket":
        return f"{server} has no such bucket"
    if code == "NoSuchKey":
        return None
    if re.search(r"status code: 40[13]", message):
        return f"{server} refused access{f' with {code}' * bool(code)}; check the keys and policy"
    if "redirect without" in message or code == "AuthorizationHeaderMalformed":
        return "the bucket is in another region; check AWS_REGION"
    if "peer certificate" in message:
        return f"the certificate of {server} is not trusted; name its authority in SSL_CERT_FILE"
    if re.search("error sending request|timed out|body error", message):
        return f"{server} does not answer"
    if found := re.search(r"status code: (5\d\d)", message):
        code = code or found[1]
    return code and f"{server} answered {code}"


def _first_line(error: Exception) -> str:
    return re.split("[\n<]", str(error))[0].strip()[:300]
